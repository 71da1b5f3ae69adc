"""How often a passing fault in an activation changes the answer."""
