"""Striking one activation in one inference, and seeing what becomes of the answer."""
