"""Reading of Blender objects into a `SceneSnapshot`."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from bpy.types import Object

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import FloatArray
from progrip_core.geometry.transforms import make_affine
from progrip_core.settings import Settings
from progrip_core.validation import validate_triangle_count

from ..bpy_utils import transforms
from ..bpy_utils.collection_membership import collect_instanced_objects
from ..bpy_utils.mesh_arrays import MeshArrays
from ..bpy_utils.parenting import group_children_by_parent
from ..bpy_utils.view_layer import ensure_object_mode
from .config import DEFAULT_EXTRACTION_CONFIG, ExtractionConfig
from .core_input import create_source
from .evaluation import EvaluatedMesh, count_triangles, evaluate_objects, has_multiple_components
from .snapshot import MeshPlacement, SceneSnapshot, SourceMesh, describe_applied_modifiers
from .validation import get_validation_error


def collect_mesh_objects(context: Any, objects: Iterable[Object]) -> list[Object]:
    """Return the meshes among `objects`, their descendants in the scene, and the collections they instance.

    An instanced object that cannot be converted is omitted, since the user did not select it.
    """
    queue = list(objects)
    children = group_children_by_parent()
    scene_objects = set(context.scene.objects)
    for obj in queue:
        queue.extend(child for child in children.pop(obj, ()) if child in scene_objects)
    queue += [obj for obj in collect_instanced_objects(queue) if obj.type == "MESH" and not get_validation_error(obj)]
    return [obj for obj in dict.fromkeys(queue) if obj.type == "MESH"]


def read_snapshot(
    context: Any,
    objects: Iterable[Object],
    settings: Settings | None = None,
    config: ExtractionConfig = DEFAULT_EXTRACTION_CONFIG,
) -> SceneSnapshot:
    """Read objects as the viewport shows them, without modifying them.

    Args:
        context: Context whose view layer evaluates the objects. It is switched to Object Mode.
        objects: Objects to read; those that are not meshes are ignored.
        settings: Inference settings. Implicit geometry requires every modifier to be applied.
        config: Extraction thresholds.

    Raises:
        ProgripError: If there is no geometry, or an object cannot be converted without loss.
    """
    mesh_objects = [obj for obj in dict.fromkeys(objects) if obj.type == "MESH"]
    _validate_objects(mesh_objects)
    ensure_object_mode(context)
    validate_triangle_count(sum(map(count_triangles, {obj.data for obj in mesh_objects})))

    allows_live_modifiers = not settings or settings.geometry == "source"
    evaluated = evaluate_objects(context, mesh_objects, allows_live_modifiers)
    surfaces = [(arrays, placement) for arrays, placement in evaluated if len(arrays.mesh.corners)]
    evaluated = surfaces or evaluated  # Input without any face is a point cloud.
    if not evaluated:
        raise ProgripError(f'"{mesh_objects[0].name}" is empty')
    source_meshes = _group_placements(evaluated, config)
    source_objects = list(dict.fromkeys(placement.source_object for _, placement in evaluated))
    may_bake = not (settings and allows_live_modifiers and settings.find == "loose" and settings.refine)
    source = create_source(source_meshes, may_bake, config)
    notes = describe_applied_modifiers(source_objects)
    return SceneSnapshot(source, source_meshes, source_objects, allows_live_modifiers, notes)


def _validate_objects(mesh_objects: list[Object]) -> None:
    if not mesh_objects:
        raise ProgripError("There is no mesh to convert")
    for obj in mesh_objects:
        if error := get_validation_error(obj):
            raise ProgripError(error)


def _group_placements(evaluated: list[EvaluatedMesh], config: ExtractionConfig) -> list[SourceMesh]:
    """Group the placements of linked meshes, and of equal meshes that have the same non-uniform scale."""
    placements_by_mesh: dict[MeshArrays, list[MeshPlacement]] = {}
    for arrays, placement in evaluated:
        placements_by_mesh.setdefault(arrays, []).append(placement)
    groups: dict[object, tuple[MeshArrays, list[MeshPlacement]]] = {}
    for arrays, placements in placements_by_mesh.items():
        key = None
        if len(placements_by_mesh) > 1:
            metric = transforms.compute_normalized_metric(placements[0].world_matrix)
            key = (arrays.compute_digest(), *metric.round(config.metric_decimals).ravel())
        groups.setdefault(key, (arrays, []))[1].extend(placements)

    source_meshes = []
    face_offset = 0
    corner_offset = 0
    for arrays, placements in groups.values():
        local_to_model = _compute_local_to_model(arrays, placements, config)
        oriented = arrays.flip_faces() if transforms.is_reflection(local_to_model) else arrays
        source_meshes.append(SourceMesh(oriented, local_to_model, placements, face_offset, corner_offset))
        face_offset += len(arrays.mesh.face_sizes)
        corner_offset += len(arrays.mesh.corners)
    return source_meshes


def _compute_local_to_model(
    arrays: MeshArrays, placements: list[MeshPlacement], config: ExtractionConfig
) -> FloatArray:
    """Return the first world matrix, without a non-uniform scale that would hide instances or alter modifiers."""
    world_matrix = placements[0].world_matrix
    if transforms.is_similarity(world_matrix):
        return world_matrix
    has_live_modifiers = any(placement.source_object.live_modifiers for placement in placements)
    if not (has_live_modifiers or _scale_hides_instances(arrays, world_matrix, config)):
        return world_matrix
    left, scales, right = np.linalg.svd(world_matrix[:3, :3])
    # With the largest scale, no error is underestimated.
    return make_affine(scales[0] * left @ right, world_matrix[:3, 3])


def _scale_hides_instances(arrays: MeshArrays, world_matrix: FloatArray, config: ExtractionConfig) -> bool:
    """Detect rotated instances, whose equal edge lengths become unequal under a non-uniform scale."""

    def count_distinct_lengths(vectors: FloatArray) -> int:
        lengths = np.sort(np.linalg.norm(vectors, axis=1))
        return 1 + int((np.diff(lengths) > config.edge_length_tolerance * lengths[1:]).sum())

    edge_vectors = np.diff(arrays.mesh.vertices[arrays.edges[: config.edge_sample_count]], axis=1)[:, 0]
    local_count = count_distinct_lengths(edge_vectors)
    world_count = count_distinct_lengths(edge_vectors @ world_matrix[:3, :3].T)
    return world_count > config.max_distinct_length_ratio * local_count and has_multiple_components(arrays)
