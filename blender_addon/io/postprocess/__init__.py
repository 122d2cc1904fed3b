"""Additions to an exported file that Blender's exporters cannot write, and inventories of what a file contains."""
