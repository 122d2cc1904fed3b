"""File formats and extensions that the command reads and writes."""

OUTPUT_FORMATS = ("blend", "glb", "fbx", "usd", "3mf")
USD_EXTENSIONS = (".usd", ".usda", ".usdc", ".usdz")
INPUT_EXTENSIONS = (".blend", ".obj", ".stl", ".ply", ".off", ".gltf", ".glb", ".fbx", ".3mf", *USD_EXTENSIONS)
UNITLESS_EXTENSIONS = (".obj", ".stl", ".ply", ".off")
