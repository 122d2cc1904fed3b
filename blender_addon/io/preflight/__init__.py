"""Validation of an input file before Blender imports it, with one module for each format.

Blender's importers convert NaN to 0. The OBJ, STL and PLY importers also parse 1,5 as 1, skip the line after a
byte-order mark, and accept most truncated files. These faults are detected here, and text in another encoding is
imported from a normalized copy.
"""
