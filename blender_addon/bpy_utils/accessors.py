"""Typed access to bpy properties that the stubs declare as unions or as optional."""

from typing import cast

from bpy.types import Context, Mesh, Object, Scene, ViewLayer


def get_mesh(obj: Object) -> Mesh:
    """Return the data of an object whose type is MESH."""
    return cast(Mesh, obj.data)


def get_scene(context: Context) -> Scene:
    """Return the scene, which exists in every context except during registration."""
    return cast(Scene, context.scene)


def get_view_layer(context: Context) -> ViewLayer:
    """Return the view layer, which exists in every context except during registration."""
    return cast(ViewLayer, context.view_layer)
