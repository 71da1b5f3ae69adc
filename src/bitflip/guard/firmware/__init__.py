"""A guard in C for the bytes of one file, for a device that has no Python."""
