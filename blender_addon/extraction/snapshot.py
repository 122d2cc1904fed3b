"""Blender objects as plain data, with names instead of references so that it remains valid after an undo.

Model space is the coordinate system of the core's input. It equals world space unless a mesh has several placements or
a non-uniform scale had to be removed.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from bpy.types import Object

from progrip_core.geometry.arrays import FloatArray, IntArray
from progrip_core.geometry.transforms import transform_points
from progrip_core.result import Source

from ..bpy_utils import transforms
from ..bpy_utils.datablocks import DatablockKey, get_local_objects
from ..bpy_utils.mesh_arrays import MeshArrays
from ..materials.material_slots import MaterialKeys, index_face_materials

BOUNDS_SAMPLE_COUNT = 256  # Vertices that approximate the bounds of each placement after the first.


@dataclass(frozen=True, eq=False)
class SourceObject:
    """The state of an input object when it was read."""

    name: str
    world_matrix: FloatArray  # (4, 4)
    live_modifiers: tuple[str, ...]  # Omitted from its mesh, and copied to its parts.
    applied_modifiers: tuple[str, ...]  # Included in its mesh.
    is_hidden: bool
    # Object types of the other geometry that its Geometry Nodes generate, which is not read.
    non_mesh_types: set[str] = field(default_factory=set)


def describe_applied_modifiers(source_objects: list[SourceObject]) -> list[str]:
    """Return a message for the user about each object that had modifiers applied."""
    return [
        f'Applied {", ".join(obj.applied_modifiers)} on "{obj.name}", as the viewport shows it.'
        for obj in source_objects
        if obj.applied_modifiers
    ]


@dataclass(frozen=True, eq=False)
class MeshPlacement:
    """One occurrence of a mesh: an object's own data, or an instance that its Geometry Nodes generate."""

    source_object: SourceObject
    world_matrix: FloatArray  # (4, 4)
    materials: MaterialKeys
    is_instance: bool = False


@dataclass(frozen=True, eq=False)
class SourceMesh:
    """A distinct mesh. The core receives it once, and its parts are repeated at every placement."""

    arrays: MeshArrays  # In local coordinates, wound to face outward in model space.
    local_to_model: FloatArray  # (4, 4) world matrix of the first placement, possibly without its non-uniform scale.
    placements: list[MeshPlacement]
    face_offset: int  # Index of its first face in `Source.mesh`.
    corner_offset: int  # Index of its first corner in `Source.mesh`.

    def compute_max_scale(self, placement: MeshPlacement) -> float:
        """Return the largest factor by which a length in model space grows at a placement."""
        if placement.world_matrix is self.local_to_model:
            return 1.0
        return float(np.linalg.norm(placement.world_matrix[:3, :3] @ np.linalg.inv(self.local_to_model[:3, :3]), 2))


def index_source_materials(source_meshes: list[SourceMesh]) -> tuple[IntArray, dict[DatablockKey | None, int]]:
    """Return (F,) int64 material indices of the source faces, and the index of each material key."""
    material_indices: dict[DatablockKey | None, int] = {}
    face_materials = [
        index_face_materials(mesh.placements[0].materials, mesh.arrays.face_material_indices, material_indices)
        for mesh in source_meshes
    ]
    return np.concatenate(face_materials), material_indices


@dataclass(frozen=True, eq=False)
class SceneSnapshot:
    """The core's input, with the data needed to build a result in the scene."""

    source: Source  # `face_objects` indexes `source_meshes`.
    source_meshes: list[SourceMesh]
    source_objects: list[SourceObject]
    allows_live_modifiers: bool  # False if every modifier had to be applied
    notes: list[str] = field(default_factory=list)  # Messages for the user.

    @property
    def is_world_space(self) -> bool:
        """Whether the core's input is exactly the geometry in the viewport."""
        return all(
            len(source_mesh.placements) == 1 and source_mesh.local_to_model is source_mesh.placements[0].world_matrix
            for source_mesh in self.source_meshes
        )

    @property
    def instanced_face_count(self) -> int:
        """The number of faces, with each mesh counted once for each of its placements."""
        return sum(
            len(source_mesh.arrays.mesh.face_sizes) * len(source_mesh.placements) for source_mesh in self.source_meshes
        )

    @cached_property
    def size(self) -> float:
        """The longest side of the world-space bounding box. Repeated placements are subsampled."""
        if self.is_world_space:
            return self.source.mesh.size
        bounds = []
        for source_mesh in self.source_meshes:
            arrays = source_mesh.arrays
            is_point_cloud = not len(arrays.mesh.face_sizes)
            points = arrays.mesh.vertices if is_point_cloud else arrays.mesh.vertices[arrays.vertex_face_counts > 0]
            for placement in source_mesh.placements:
                world_points = transform_points(placement.world_matrix, points)
                bounds += [world_points.min(0), world_points.max(0)]
                points = points[:: 1 + len(points) // BOUNDS_SAMPLE_COUNT]
        return float(np.ptp(bounds, axis=0).max())

    def get_objects(self) -> dict[SourceObject, Object]:
        """Look up the object of each source, and raise ProgripError if one no longer exists."""
        objects = get_local_objects(source.name for source in self.source_objects)
        return dict(zip(self.source_objects, objects, strict=True))

    def get_source_mesh(self, faces: IntArray) -> SourceMesh:
        """Return the source mesh that contains these face indices of `source.mesh`."""
        return self.source_meshes[0 if self.source.face_objects is None else self.source.face_objects[faces[0]]]


def get_original_winding_arrays(source_mesh: SourceMesh) -> MeshArrays:
    """Return the arrays with the winding of the original datablock."""
    arrays = source_mesh.arrays
    return arrays.flip_faces() if transforms.is_reflection(source_mesh.local_to_model) else arrays
