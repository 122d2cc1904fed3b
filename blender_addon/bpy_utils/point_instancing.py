"""Geometry Nodes instancing on points, which scales better than one object per instance."""

from typing import Any

import bpy
import numpy as np
from bpy.types import NodeTree, Object
from mathutils import Euler, Matrix

from progrip_core.geometry.arrays import FloatArray

from . import transforms
from .datablocks import DatablockTracker
from .mesh_arrays import AttributeLayer, read_attribute_values, write_attribute_layer
from .modifiers import get_modifier_input, set_modifier_input
from .node_builder import NodeTreeBuilder

INSTANCER_MODIFIER_NAME = "ProGRIP Copies"
INSTANCER_GROUP_PROPERTY = "progrip_copies"  # Marks the shared node group.
MIN_POINT_INSTANCE_COUNT = 3  # With fewer, a prototype and an instancer do not reduce the object count.


def create_point_instancer(prototype: Any, matrices: FloatArray, tracker: DatablockTracker) -> Object:
    """Create an object that instances the prototype at each of the shear-free matrices (M, 4, 4)."""
    data = tracker.track_datablock(bpy.data.meshes.new(f"{prototype.data.name} copies"))
    data.vertices.add(len(matrices))
    locations, rotations, scales = zip(*map(transforms.decompose_matrix, matrices), strict=True)
    angles = [rotation.to_euler()[:] for rotation in rotations]
    for name, values in {"position": locations, "rotation": angles, "scale": scales}.items():
        write_attribute_layer(data, name, AttributeLayer("POINT", "FLOAT_VECTOR", np.array(values)))
    instancer = tracker.create_object(data.name, data)
    modifier: Any = instancer.modifiers.new(INSTANCER_MODIFIER_NAME, "NODES")
    existing = (group for group in bpy.data.node_groups if group.get(INSTANCER_GROUP_PROPERTY))
    modifier.node_group = next(existing, None) or tracker.track_datablock(_create_instancing_group())
    set_modifier_input(modifier, "Part", prototype)
    return instancer


def get_instancer_prototype(obj: Object) -> Object | None:
    """Return the object that `obj` instances on its points, or None if it is not an instancer."""
    if INSTANCER_MODIFIER_NAME not in obj.modifiers:
        return None
    return get_modifier_input(obj.modifiers[INSTANCER_MODIFIER_NAME], "Part")


def get_instanced_collections(obj: Any) -> list[Any]:
    """Return the collections that a point cloud's nodes read. Blender imports a USD PointInstancer in this form."""
    modifiers = obj.modifiers if obj.type == "POINTCLOUD" else ()
    groups = [modifier.node_group for modifier in modifiers if modifier.type == "NODES" and modifier.node_group]
    nodes = [node for group in groups for node in group.nodes if node.type == "COLLECTION_INFO"]
    return [collection for node in nodes if (collection := node.inputs["Collection"].default_value)]


def read_instance_matrices(instancer: Any) -> FloatArray:
    """Return the instance matrices (M, 4, 4) in the instancer's coordinates."""
    attributes = instancer.data.attributes
    columns = (read_attribute_values(attributes[name]).tolist() for name in ("position", "rotation", "scale"))
    rows = zip(*columns, strict=True)
    return np.array([Matrix.LocRotScale(location, Euler(angles), scale) for location, angles, scale in rows])


def _create_instancing_group() -> NodeTree:
    builder = NodeTreeBuilder(INSTANCER_MODIFIER_NAME, {"Part": "NodeSocketObject"})
    builder.tree[INSTANCER_GROUP_PROPERTY] = 1
    part = builder.add_node("GeometryNodeObjectInfo", {"Object": builder.inputs["Part"], "As Instance": True})[
        "Geometry"
    ]
    inputs = {"Points": builder.inputs["Geometry"], "Instance": part}
    for name in ("rotation", "scale"):
        inputs[name.title()] = builder.add_node(
            "GeometryNodeInputNamedAttribute", {"Name": name}, data_type="FLOAT_VECTOR"
        )[0]
    return builder.connect_output(builder.add_node("GeometryNodeInstanceOnPoints", inputs)[0])
