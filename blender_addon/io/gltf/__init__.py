"""Reading and editing of glTF documents, so that a conversion replaces only their meshes."""
