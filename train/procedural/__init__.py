"""Procedural generators of training shapes."""
