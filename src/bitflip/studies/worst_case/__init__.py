"""The fewest flips that break a model."""
