"""Helpers over bpy that are independent of parts and results."""
