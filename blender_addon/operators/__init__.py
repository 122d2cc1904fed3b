"""The add-on's operators. Blender displays each operator's class docstring as its tooltip."""
