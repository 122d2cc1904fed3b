"""Picking a part with clicks: the mask under the pointer, and cutting a selection out with its instances."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from progrip_core.errors import ProgripError
from progrip_core.exact.matcher import ExactMatcher
from progrip_core.fused.instance_search import InstanceSearchConfig
from progrip_core.fused.part_selection import SelectionConfig
from progrip_core.fused.pipeline import FusedConfig, find_fused_parts
from progrip_core.fused.predictions import predict_surface
from progrip_core.fused.proposals import ProposalConfig
from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray, apply_blockwise, normalize_vectors
from progrip_core.geometry.labels import relabel_consecutive
from progrip_core.geometry.transforms import inverse_transform_points
from progrip_core.geometry.winding import WindingVolume
from progrip_core.models import weights
from progrip_core.pipeline.click_masks import ClickSegmenter
from progrip_core.pipeline.face_sets import compute_face_areas, remove_specks
from progrip_core.pipeline.inference import find_instances_of_faces, is_fused_object
from progrip_core.pipeline.pivots import attach_pivots
from progrip_core.pipeline.solids import close_face_sets
from progrip_core.program import REMAINDER_NAME, Program, make_canonical_part
from progrip_core.result import MeshedPart, ProgressCallback, Result, Source, SourceCorrespondence
from progrip_core.settings import Settings
from progrip_core.validation import validate_settings, validate_source

Click = tuple[FloatArray, int, bool]  # A (3,) point in model space, a mask level, and whether it subtracts.

# The user picks what the network missed, so the network's support must not rank the instances. With `iou_exponent=0`,
# each has the selection's support, and its merit depends only on the creases at its border and on an exact fit.
SELECTION_SEARCH_CONFIG = FusedConfig(
    selection=SelectionConfig(
        proposals=ProposalConfig(iou_exponent=0),
        search=InstanceSearchConfig(
            max_target_count=64, max_target_distance=3, min_relative_merit=0.35, inexact_fit_exponent=8
        ),
    ),
)


@dataclass(frozen=True)
class PickingConfig:
    """Thresholds, as fractions of areas, and the configuration of the search on a fused mesh."""

    component_snap_fraction: float = 0.2  # A mask that takes or leaves less of a separate component takes all or none.
    max_component_fraction: float = 0.5  # Of a modeled object. A smaller component is the likeliest part.
    min_size_step: float = 1.25  # Between such a component and the next smaller or larger mask.
    min_selection_iou: float = 0.6  # If the search cuts out something less like the selection, it is not used.
    fused: FusedConfig = SELECTION_SEARCH_CONFIG


DEFAULT_CONFIG = PickingConfig()


class SurfacePicker:
    """One pass of the network over an object, and the masks that follow from it.

    Masks select among Q patches: the faces of one connected component that are nearest to one surface sample. Their
    number, and so the cost of a mask, does not grow with the number of faces.

    Attributes:
        faces: (F,) the object's faces in the source.
        face_patches: (F,) the patch of each.
        volume: The object, welded.
        is_fused: Whether it is a fused mesh.
    """

    def __init__(
        self, source: Source, object_index: int, settings: Settings, config: PickingConfig = DEFAULT_CONFIG
    ) -> None:
        """Run the encoder on the faces with `object_index` in `source.face_objects`."""
        matcher = ExactMatcher(source, settings)
        self._config = config
        self.faces = np.flatnonzero(matcher.face_objects == object_index)
        self.is_fused = is_fused_object(matcher, self.faces)
        self.volume = WindingVolume(matcher.extract_welded_mesh(self.faces))
        mesh = self.volume.mesh
        if not mesh.triangle_areas.any():
            raise ProgripError("The mesh has no surface to pick a part on")
        model = weights.load_model(settings.weights, settings.device)
        predictions = predict_surface(mesh, model, self.volume.is_boundary_vertex)
        self._superpoints = predictions.superpoints
        self._segmenter = ClickSegmenter(predictions)
        self._propose_logits = lru_cache(1)(self._segmenter.propose_logits)  # The wheel keeps the sample.

        face_samples = apply_blockwise(self._find_samples, mesh.face_centers, mesh.compute_face_area_vectors())
        face_components = relabel_consecutive(matcher.face_components[self.faces])
        sample_count = len(self._superpoints.samples)
        keys, self.face_patches = np.unique(face_components * sample_count + face_samples, return_inverse=True)
        self._patch_components, self._patch_samples = np.divmod(keys, sample_count)
        self._patch_areas = np.bincount(self.face_patches, compute_face_areas(mesh)) / mesh.triangle_areas.sum()

    def compute_mask(self, point: FloatArray, level: int, scope: BoolArray | None = None) -> tuple[BoolArray, int]:
        """Return the (Q,) mask at a (3,) point in model space, and `level` clamped to the masks that exist there.

        Level 0 is the likeliest part. Negative levels are smaller masks, and positive levels larger ones. A point
        outside the (Q,) mask `scope` gets level 0.
        """
        config = self._config
        mesh = self.volume.mesh
        _, triangles, points = self.volume.surface.find_closest_points(point[None])
        sample_index = int(self._find_samples(points, mesh.triangle_area_vectors[triangles])[0])
        patch = self.face_patches[mesh.triangle_faces[triangles[0]]]
        level = level if scope is None or scope[patch] else 0
        component = self._patch_components[patch]
        logits, default_index = self._propose_logits(sample_index)
        choices: list[FloatArray | None] = list(logits)  # None stands for the component.
        component_area = self._component_areas[component]
        if not self.is_fused and component_area < config.max_component_fraction:
            ratios = (logits > 0) @ self._superpoints.areas / max(component_area, np.finfo(np.float32).tiny)
            smaller = logits[ratios < 1 / config.min_size_step]
            choices = [*smaller, None, *logits[ratios > config.min_size_step]]
            default_index = len(smaller)

        index = min(max(default_index + level, 0), len(choices) - 1)
        if (choice := choices[index]) is None:
            return self._patch_components == component, 0
        mask = self._segmenter.compute_mask(choice, sample_index)[self._patch_samples]
        mask[patch] = True
        return self._snap_to_components(mask, component), index - default_index

    def select_faces(self, clicks: list[Click]) -> BoolArray:
        """Return (F,) the faces that remain when the masks of `clicks` are added or subtracted in order."""
        selection = np.zeros(len(self._patch_areas), bool)
        for point, level, is_subtracted in clicks:
            selection[self.compute_mask(point, level)[0]] = not is_subtracted
        return remove_specks(self.volume.mesh, selection[self.face_patches])

    @cached_property
    def _component_areas(self) -> FloatArray:
        return np.bincount(self._patch_components, self._patch_areas)

    def _find_samples(self, points: FloatArray, area_vectors: FloatArray) -> IntArray:
        samples = self._superpoints.samples
        points = inverse_transform_points(samples.to_model, points).astype(np.float32)
        normals = normalize_vectors(area_vectors @ samples.to_model[:3, :3]).astype(np.float32)
        return samples.find_nearest_by_grid(points, normals, exact=True)

    def _snap_to_components(self, mask: BoolArray, clicked_component: int) -> BoolArray:
        margins = self._config.component_snap_fraction * self._component_areas
        covered_areas = np.bincount(self._patch_components, self._patch_areas * mask)
        is_whole = (covered_areas > self._component_areas - margins) & (self._component_areas < 1 - margins)
        is_dropped = covered_areas < margins
        is_dropped[clicked_component] = False
        return (mask | is_whole[self._patch_components]) & ~is_dropped[self._patch_components]


_pickers: dict[str, SurfacePicker] = {}  # The last one, by the digest of its input.


def prepare_picking(
    source: Source, object_index: int, settings: Settings, progress: ProgressCallback
) -> tuple[str, IntArray]:
    """Make the first pass over one object, unless the last call has made it.

    Returns:
        A key for `compute_hover_mask`, and (F,) the patch of each face of the object.
    """
    validate_settings(settings)
    validate_source(source)
    digest = hashlib.blake2b(repr((object_index, settings.weights, settings.device)).encode())
    for array in (source.mesh.vertices, source.mesh.corners, source.mesh.face_sizes):
        digest.update(np.ascontiguousarray(array).data)
    key = digest.hexdigest()
    if key not in _pickers:
        _pickers.clear()
        progress("Proposing parts", 0)
        _pickers[key] = SurfacePicker(source, object_index, settings)
    return key, _pickers[key].face_patches


def compute_hover_mask(
    key: str, point: FloatArray, level: int, scope: BoolArray | None
) -> tuple[BoolArray, int] | None:
    """Call `SurfacePicker.compute_mask`, or return None if another object has been prepared since `key`."""
    return _pickers[key].compute_mask(point, level, scope) if key in _pickers else None


def cut_picked_part(
    source: Source,
    object_index: int,
    clicks: list[Click],
    settings: Settings,
    progress: ProgressCallback,
    config: PickingConfig = DEFAULT_CONFIG,
) -> tuple[Result, list[int]]:
    """Cut out what `clicks` select on one object, and link its instances. It is cut out even if it has no other.

    Returns:
        A result that covers the source, and the indices of the parts that were cut out. The first holds the selection,
        and the others are its look-alikes that could not be linked to it.

    Raises:
        ProgripError: The clicks select nothing, or the whole source.
    """
    picker = _pickers[prepare_picking(source, object_index, settings, progress)[0]]
    is_selected = picker.select_faces(clicks)
    if not is_selected.any():
        raise ProgripError("Nothing is left of the selection")
    if is_selected.sum() == len(source.mesh.face_sizes):
        raise ProgripError("That is the whole object. Choose a smaller mask with the wheel, or a lower level")
    if not picker.is_fused or is_selected.all():
        progress("Finding copies", 0.3)
        return attach_pivots(find_instances_of_faces(source, picker.faces[is_selected], settings)), [0]

    matcher = ExactMatcher(source, settings)
    picked_indices: list[int] = []

    def cut_selection(fused_source: Source) -> Result:
        size = matcher.tolerance.model_size
        result = find_fused_parts(fused_source, size, settings, progress, picker.volume, is_selected, config.fused)
        picked_indices[:] = _find_picked_parts(result, compute_face_areas(picker.volume.mesh), is_selected, config)
        if picked_indices:
            return replace(result, notes=[])
        picked_indices.append(0)
        return _split_off_selection(fused_source, is_selected, settings.cap)

    return attach_pivots(matcher.build_result([matcher.delegate_faces(picker.faces, cut_selection)])), picked_indices


def _find_picked_parts(result: Result, areas: FloatArray, is_selected: BoolArray, config: PickingConfig) -> list[int]:
    """Return the part that has the selection as an instance, then all that are linked or suggested; or else none."""

    def compute_iou(meshed_part: MeshedPart) -> float:
        # The prototype's own triangles give the area, since they sample another instance's faces only sparsely.
        surface = slice(len(meshed_part.mesh.face_sizes) - meshed_part.cap_face_count)
        part_areas = compute_face_areas(meshed_part.mesh)[surface]
        overlap = max(part_areas[is_selected[origin.faces[surface]]].sum() for origin in meshed_part.origins)
        return overlap / (part_areas.sum() + areas[is_selected].sum() - overlap)

    ious = np.array([compute_iou(meshed_part) for meshed_part in result.built])
    if ious.max(initial=0) < config.min_selection_iou:
        return []
    linked = [index for index, meshed_part in enumerate(result.built) if len(meshed_part.origins) > 1]
    suggested = [index for miss in result.near_misses for index in (miss.part, miss.replaced_part) if index is not None]
    return list(dict.fromkeys([int(ious.argmax()), *linked, *suggested]))


def _split_off_selection(source: Source, is_selected: BoolArray, cap: bool) -> Result:
    """Return two parts with one instance each: the (F,) selected faces, and the others."""
    mesh = source.mesh
    face_sets = [np.flatnonzero(is_selected), np.flatnonzero(~is_selected)]
    if cap:
        solids = close_face_sets(mesh, face_sets)
    else:
        correspondences = [SourceCorrespondence(faces, mesh.get_face_corners(faces)) for faces in face_sets]
        solids = [(mesh.select_faces(each.faces), each, 0) for each in correspondences]
    built = []
    for name, (solid, correspondence, cap_face_count) in zip(("Part", REMAINDER_NAME), solids, strict=True):
        part = make_canonical_part(name, solid, np.eye(4)[None], np.zeros(1))
        built.append(MeshedPart(part, part.mesh or solid, [correspondence], cap_face_count))
    return Result(Program([each.part for each in built]), built)
