"""Reading and editing of USD stages. Import these modules lazily, since Blender can be built without OpenUSD."""
