"""Detection of rows, grids, rings and mirror pairs among the instances of a program. Blender loads it too."""
