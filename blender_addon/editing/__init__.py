"""Creating and modifying results. The scene is the source of truth: a part is a mesh, and its users are instances."""
