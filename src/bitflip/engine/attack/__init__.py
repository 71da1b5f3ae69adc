"""Finding the flips that do most harm, on top of those that a model already has."""
