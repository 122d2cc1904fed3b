"""Converting many files without a window. Only `child` and what it imports use bpy."""
