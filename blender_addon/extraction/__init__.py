"""Extraction of Blender objects into the core's arrays."""
