"""Import and export of 3MF with lib3mf, since Blender has neither."""
