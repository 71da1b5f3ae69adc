"""Single flips in a language model: run the first tokens only, from the damaged block on."""
