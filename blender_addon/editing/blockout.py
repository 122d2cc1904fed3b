"""A program of a 3D shape language as objects to edit: primitives with live Boolean modifiers, or linked cuboids."""

from typing import Any

import bmesh
import bpy
import numpy as np
from bpy.types import Context, Object

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import FloatArray
from progrip_core.geometry.boxes import BOX_SYMMETRIES
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.transforms import make_affine, transform_points
from progrip_core.languages.fitted_program import FittedProgram, Solid

from ..bpy_utils.accessors import get_scene
from ..bpy_utils.mesh_arrays import read_property_array
from ..bpy_utils.transforms import compute_mean_scale, get_world_matrix, set_matrix_basis

BOOLEAN_OPERATIONS = {"union": "UNION", "intersection": "INTERSECT", "difference": "DIFFERENCE"}
SPHERE_SEGMENT_COUNT = 32
# In voxels. Each operand is this much larger than the one before, because faces that are coplanar only up to
# rounding would leave a skin over a cut.
OPERAND_GROWTH = 0.004
IDENTITY = np.eye(4)


def read_upright_mesh(context: Context, obj: Object) -> tuple[Mesh, FloatArray]:
    """Return the evaluated triangles of `obj` in a rigid frame (4, 4) along its axes, with z nearest to up."""
    evaluated: Any = obj.evaluated_get(context.evaluated_depsgraph_get())
    to_world = get_world_matrix(evaluated)
    if not compute_mean_scale(to_world) > 0:
        raise ProgripError(f'"{obj.name}" has a scale of zero')
    left, _, right = np.linalg.svd(to_world[:3, :3])
    rotations = left @ right @ BOX_SYMMETRIES
    rotation = max(rotations[np.linalg.det(rotations) > 0], key=np.trace)
    frame = make_affine(rotation, to_world[:3, 3])
    vertices = read_property_array(evaluated.data.vertices, "co", 3, np.float32)
    triangles = read_property_array(evaluated.data.loop_triangles, "vertices", 3, np.int32)
    return Mesh.from_faces(transform_points(np.linalg.inv(frame) @ to_world, vertices), triangles), frame


def build_blockout(context: Context, fitted: FittedProgram, name: str, frame: FloatArray = IDENTITY) -> list[Object]:
    """Add a collection with an empty at `frame` (4, 4) and the program's objects below it, and a text with the program.

    Returns:
        The objects that make up the shape. The others are Boolean operands, shown as wires and not rendered.
    """
    assert fitted.to_model is not None
    name = f"{name} {fitted.language}"
    collection: Any = bpy.data.collections.new(name)
    get_scene(context).collection.children.link(collection)
    root = bpy.data.objects.new(name, None)
    root.empty_display_size = 4 * fitted.to_model[0, 0]
    set_matrix_basis(root, frame)
    collection.objects.link(root)
    bpy.data.texts.new(name).write(fitted.format_file())

    growth = OPERAND_GROWTH if any(solid.kind in BOOLEAN_OPERATIONS for solid in fitted.solids) else 0
    stack: list[Any] = []
    primitive_count = 0
    for solid in fitted.solids:
        if solid.kind in BOOLEAN_OPERATIONS:
            operand = stack.pop()
            _add_boolean_modifier(stack[-1], operand, solid.kind)
            continue
        instances = _create_instances(
            solid, growth * primitive_count, fitted.to_model, f"{solid.kind} {primitive_count + 1}"
        )
        primitive_count += 1
        for instance in instances:
            instance.parent = root
            collection.objects.link(instance)
        stack += instances
    return stack


def _create_instances(solid: Solid, growth: float, to_model: FloatArray, name: str) -> list[Object]:
    """Create one mesh at its true size, and an object with a scale of 1 for each pose."""
    assert solid.size is not None and solid.poses is not None
    builder: Any = bmesh.new()
    if solid.kind == "box":
        bmesh.ops.create_cube(builder, size=1)
    else:
        bmesh.ops.create_uvsphere(
            builder, u_segments=SPHERE_SEGMENT_COUNT, v_segments=SPHERE_SEGMENT_COUNT // 2, radius=0.5
        )
    bmesh.ops.scale(builder, vec=((solid.size + growth) * to_model[0, 0]).tolist(), verts=builder.verts)
    mesh = bpy.data.meshes.new(name)
    builder.to_mesh(mesh)
    builder.free()
    instances = [bpy.data.objects.new(name, mesh) for _ in solid.poses]
    for instance, pose in zip(instances, solid.poses, strict=True):
        set_matrix_basis(instance, make_affine(pose[:3, :3], transform_points(to_model, pose[:3, 3])))
    return instances


def _add_boolean_modifier(obj: Any, operand: Object, operator: str) -> None:
    modifier = obj.modifiers.new(f"{operator} {operand.name}", "BOOLEAN")
    modifier.operation = BOOLEAN_OPERATIONS[operator]
    modifier.solver = "EXACT"
    modifier.object = operand
    operand.display_type = "WIRE"
    operand.hide_render = True
