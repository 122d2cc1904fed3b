"""File import, export and preview rendering."""
