"""Conversion of the core's result to instances in the coordinates of their source meshes."""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from progrip_core.geometry.arrays import BoolArray, FloatArray
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.transforms import make_affine, transform_points
from progrip_core.program import REMAINDER_NAME, Part
from progrip_core.result import Atlas, MeshedPart, Result, SourceCorrespondence

from ..bpy_utils import transforms
from ..bpy_utils.attribute_transfer import is_isomorphic_component
from ..extraction.snapshot import MeshPlacement, SceneSnapshot, SourceMesh, SourceObject


@dataclass(frozen=True, eq=False)
class LocalInstance:
    """An instance of a part within one source mesh."""

    index: int  # Among the instances of its part.
    source_mesh: SourceMesh
    correspondence: SourceCorrespondence | None  # With indices into `source_mesh`; None for a point cloud.
    pose: FloatArray  # (4, 4) from the part's frame to the local coordinates of `source_mesh`.
    error: float  # In model units.
    is_whole_mesh: bool  # Whether it is the only instance in `source_mesh`.

    @property
    def atlas(self) -> Atlas | None:
        """The source location of its baked pixels, if it has any."""
        return self.correspondence.baked if self.correspondence else None


@dataclass(frozen=True, eq=False)
class PlacedInstance:
    """A local instance at one placement of its source mesh."""

    local_instance: LocalInstance
    placement: MeshPlacement

    @property
    def world_matrix(self) -> FloatArray:
        """(4, 4) from the part's frame to world space."""
        return self.placement.world_matrix @ self.local_instance.pose

    @property
    def error(self) -> float:
        """An upper bound on the error, in world units."""
        return self.local_instance.error * self.local_instance.source_mesh.compute_max_scale(self.placement)


@dataclass(frozen=True, eq=False)
class ScenePart:
    """A part with its mesh and its local instances."""

    index: int
    part: Part
    mesh: Mesh
    local_instances: list[LocalInstance]
    cap_face_count: int = 0  # The last faces of `mesh`, which close its cuts.
    pivot: FloatArray | None = None  # (3,) in the part's frame: the preferred origin of its objects.

    @property
    def is_implicit(self) -> bool:
        """Whether the mesh was decoded from a latent."""
        return self.part.mesh is None

    @property
    def atlases(self) -> list[Atlas]:
        """The atlas of each local instance that has one. They all have the same layout."""
        return [instance.atlas for instance in self.local_instances if instance.atlas]


def collect_scene_parts(snapshot: SceneSnapshot, result: Result) -> list[ScenePart]:
    """Return the result's parts, without the instances that are unsafe for reasons unknown to the core.

    An instance is unsafe if its object's non-uniform scale takes its error above the tolerance, or if it is under a
    live modifier without being a whole component of identical topology. Its faces go to a remainder part.
    """
    part_source_meshes = [
        [snapshot.get_source_mesh(correspondence.faces) for correspondence in meshed.origins] for meshed in result.built
    ]
    instance_counts = Counter(chain.from_iterable(part_source_meshes))
    parts = []
    for index, (meshed, source_meshes) in enumerate(zip(result.built, part_source_meshes, strict=True)):
        point_cloud_sources = [snapshot.source_meshes[0]] * len(meshed.part.errors)
        instances = _create_local_instances(meshed, source_meshes or point_cloud_sources, instance_counts)
        parts.append(ScenePart(index, meshed.part, meshed.mesh, instances, meshed.cap_face_count, meshed.pivot))
    unsafe_instances = _find_unsafe_instances(snapshot, parts, result.program.tolerance)
    return _replace_with_remainders(parts, unsafe_instances) if unsafe_instances else parts


def find_rescaled_sources(parts: list[ScenePart]) -> set[SourceObject]:
    """Return the sources in whose coordinates the pose of some instance changes lengths."""
    rescaled_meshes = set()
    for part in parts:
        linear_maps = np.array([instance.pose[:3, :3] for instance in part.local_instances])
        deviations = np.abs(linear_maps.transpose(0, 2, 1) @ linear_maps - np.eye(3)).max((1, 2))
        for index in np.flatnonzero(deviations > transforms.FLOAT32_TOLERANCE):
            rescaled_meshes.add(part.local_instances[index].source_mesh)
    return {placement.source_object for source_mesh in rescaled_meshes for placement in source_mesh.placements}


def exclude_sources(
    snapshot: SceneSnapshot, parts: list[ScenePart], sources: Container[SourceObject]
) -> tuple[list[SourceMesh], list[ScenePart]]:
    """Return the source meshes and the parts without the placements of `sources`, omitting those that become empty."""
    remaining_meshes = {}
    for source_mesh in snapshot.source_meshes:
        placements = [placement for placement in source_mesh.placements if placement.source_object not in sources]
        if len(placements) == len(source_mesh.placements):
            remaining_meshes[source_mesh] = source_mesh
        elif placements:
            remaining_meshes[source_mesh] = replace(source_mesh, placements=placements)
    remaining_parts = []
    for part in parts:
        instances = [
            instance if source_mesh is instance.source_mesh else replace(instance, source_mesh=source_mesh)
            for instance in part.local_instances
            if (source_mesh := remaining_meshes.get(instance.source_mesh))
        ]
        if instances:
            remaining_parts.append(replace(part, local_instances=instances))
    return list(remaining_meshes.values()), remaining_parts


def _create_local_instances(
    meshed: MeshedPart, source_meshes: list[SourceMesh], instance_counts: Counter[SourceMesh]
) -> list[LocalInstance]:
    poses = np.linalg.solve([source_mesh.local_to_model for source_mesh in source_meshes], meshed.part.matrices)
    instances = []
    for index, (source_mesh, error) in enumerate(zip(source_meshes, meshed.part.errors.tolist(), strict=True)):
        correspondence = meshed.origins[index] if meshed.origins else None
        if correspondence and source_mesh.face_offset:
            faces = correspondence.faces - source_mesh.face_offset
            corners = correspondence.corners - source_mesh.corner_offset
            correspondence = replace(correspondence, faces=faces, corners=corners)
        is_whole_mesh = instance_counts[source_mesh] == 1
        instances.append(LocalInstance(index, source_mesh, correspondence, poses[index], error, is_whole_mesh))
    return instances


def _find_unsafe_instances(snapshot: SceneSnapshot, parts: list[ScenePart], tolerance: float) -> list[LocalInstance]:
    world_tolerance = tolerance * snapshot.size / snapshot.source.mesh.size if tolerance else 0.0
    max_world_error = world_tolerance * (1 + transforms.FLOAT32_TOLERANCE)
    max_scales = {mesh: max(map(mesh.compute_max_scale, mesh.placements)) for mesh in snapshot.source_meshes}
    has_live_modifiers = {
        mesh: any(placement.source_object.live_modifiers for placement in mesh.placements)
        for mesh in snapshot.source_meshes
    }

    def is_unsafe(part: ScenePart, instance: LocalInstance) -> bool:
        if instance.correspondence is None or part.is_implicit:
            return False
        if instance.error <= tolerance and instance.error * max_scales[instance.source_mesh] > max_world_error:
            return True
        return has_live_modifiers[instance.source_mesh] and not (
            transforms.is_similarity(instance.pose)
            and is_isomorphic_component(instance.source_mesh.arrays, instance.correspondence, part.mesh)
        )

    return [instance for part in parts for instance in part.local_instances if is_unsafe(part, instance)]


def _replace_with_remainders(parts: list[ScenePart], unsafe_instances: list[LocalInstance]) -> list[ScenePart]:
    """Remove the unsafe instances, and add one part for the uncovered faces of each affected source mesh."""
    affected_meshes = dict.fromkeys(instance.source_mesh for instance in unsafe_instances)
    uncovered = {mesh: np.ones(len(mesh.arrays.mesh.face_sizes), bool) for mesh in affected_meshes}
    excluded = set(unsafe_instances)
    safe_parts = []
    for part in parts:
        instances = [instance for instance in part.local_instances if instance not in excluded]
        if instances:
            safe_parts.append(replace(part, local_instances=instances))
        for instance in instances:
            if instance.correspondence and instance.source_mesh in uncovered:
                uncovered[instance.source_mesh][instance.correspondence.faces] = False
    remainder_meshes = [source_mesh for source_mesh, face_mask in uncovered.items() if face_mask.any()]
    for index, source_mesh in enumerate(remainder_meshes, len(parts)):
        safe_parts.append(_create_remainder_part(index, source_mesh, uncovered[source_mesh]))
    return safe_parts


def _create_remainder_part(index: int, source_mesh: SourceMesh, face_mask: BoolArray) -> ScenePart:
    faces = np.flatnonzero(face_mask)
    mesh = source_mesh.arrays.mesh.select_faces(faces)
    center = (mesh.vertices.min(0) + mesh.vertices.max(0)) / 2
    pose = make_affine(np.linalg.inv(source_mesh.local_to_model[:3, :3]), center)
    mesh = replace(mesh, vertices=transform_points(np.linalg.inv(pose), mesh.vertices))
    matrices = (source_mesh.local_to_model @ pose)[None]
    part = Part.from_matrices(REMAINDER_NAME, mesh.vertices.max(0), matrices, np.zeros(1), mesh=mesh)
    correspondence = SourceCorrespondence(faces, source_mesh.arrays.mesh.get_face_corners(faces))
    instance = LocalInstance(0, source_mesh, correspondence, pose, 0.0, bool(face_mask.all()))
    return ScenePart(index, part, mesh, [instance])
