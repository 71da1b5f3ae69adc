"""Rewriting a model, in standard operators, so that single flips no longer break it."""
