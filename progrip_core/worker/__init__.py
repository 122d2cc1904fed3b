"""The subprocess that runs the core for Blender."""
