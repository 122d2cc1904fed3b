"""The data that a result stores in a .blend file, and queries on it."""
