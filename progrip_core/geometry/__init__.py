"""Geometry algorithms on meshes and point clouds, independent of parts and of torch."""
