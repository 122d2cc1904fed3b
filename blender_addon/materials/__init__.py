"""Material slots, textures and texture coordinates."""
