"""The search on a fused mesh: the network proposes parts, and the mesh decides which of them are linked."""

from dataclasses import dataclass, field, replace

import numpy as np

from progrip_core.fused.decomposition import Decomposer, DecompositionConfig
from progrip_core.fused.granularity import GranularityConfig, scale_decomposition, scale_selection
from progrip_core.fused.linking import LinkedPart, Suggestion
from progrip_core.fused.part_selection import PartSelector, SelectionConfig
from progrip_core.fused.predictions import PartInstances, SurfacePredictions, predict_surface
from progrip_core.fused.segments import Segment, SkirtConfig, extend_caps
from progrip_core.fused.verification import LinkTest, VerificationConfig
from progrip_core.geometry.arrays import BoolArray, FloatArray
from progrip_core.geometry.sampling import DEFAULT_SAMPLE_COUNT, sample_surface
from progrip_core.geometry.winding import WindingVolume
from progrip_core.models import weights
from progrip_core.program import REMAINDER_NAME, Program, make_canonical_part
from progrip_core.result import MeshedPart, NearMiss, ProgressCallback, Result, Source
from progrip_core.settings import Settings
from progrip_core.texturing.atlas import attach_texture_atlas
from progrip_core.texturing.correspondence import compute_instance_correspondences, restore_polygons

NO_REPEATS_NOTE = "No repeats were found on this surface, so nothing is linked."


@dataclass(frozen=True)
class FusedConfig:
    """The configuration of each stage."""

    selection: SelectionConfig = field(default_factory=SelectionConfig)
    decomposition: DecompositionConfig = field(default_factory=DecompositionConfig)
    verification: VerificationConfig = field(default_factory=VerificationConfig)
    skirts: SkirtConfig = field(default_factory=SkirtConfig)
    granularity: GranularityConfig = field(default_factory=GranularityConfig)


DEFAULT_CONFIG = FusedConfig()


def search_part_instances(
    predictions: SurfacePredictions,
    size: float,
    settings: Settings,
    is_free: BoolArray | None = None,
    is_selected: BoolArray | None = None,
    config: FusedConfig = DEFAULT_CONFIG,
) -> list[PartInstances]:
    """Return the parts among the surface samples, repeated ones first. They have not passed the link test yet.

    Args:
        predictions: The network's, on N samples.
        size: The whole model's longest side.
        settings: Gives the tolerance and the smallest part.
        is_free: (N,) the samples to search; all by default.
        is_selected: (N,) samples that the user selected. If given, they are the only part that is searched.
        config: Thresholds.
    """
    superpoints = predictions.superpoints
    selection = scale_selection(config.selection, settings.granularity, config.granularity)
    percent = size / superpoints.samples.size / 100
    # A tight tolerance does not narrow the search, so that what it rules out can be suggested.
    tolerance = max((settings.tolerance or 0) * percent, config.verification.default_tolerance)
    selected_mask = None if is_selected is None else is_selected[superpoints.center_indices]
    selector = PartSelector(predictions, tolerance, selection, is_free, selected_mask)
    if selected_mask is None:
        selector.select_repeated_parts(settings.smallest_part * percent)
        selector.select_single_parts()
    elif np.array_equal(selector.proposals.masks[0], selected_mask):  # Otherwise it was too small to be a proposal.
        selector.accept_hypothesis(selector.finder.find_instances(0), min_instance_count=2)
    return selector.parts


def find_fused_parts(
    source: Source,
    size: float,
    settings: Settings,
    progress: ProgressCallback,
    winding_volume: WindingVolume | None = None,
    is_selected: BoolArray | None = None,
    config: FusedConfig = DEFAULT_CONFIG,
) -> Result:
    """Decompose one object into whole parts, and link the instances that pass the link test.

    Args:
        source: The object's faces, welded.
        size: The whole model's longest side.
        settings: The user's choices.
        progress: Receives the stage and the fraction done.
        winding_volume: That of `source.mesh`, if the caller has it.
        is_selected: (F,) faces that the user selected. If given, part 0 is these faces and their instances.
        config: Thresholds.

    Returns:
        Parts that cover every face once, or no parts if the object is a single one.
    """
    progress("Proposing parts", 0)
    volume = winding_volume or WindingVolume(source.mesh)
    source = replace(source, mesh=volume.mesh)
    model = weights.load_model(settings.weights, settings.device)
    predictions = predict_surface(volume.mesh, model, volume.is_boundary_vertex)
    samples = predictions.superpoints.samples
    sample_triangles = sample_surface(volume.mesh, DEFAULT_SAMPLE_COUNT)[1]

    progress("Fitting copies", 0.3)
    tolerance = None if settings.tolerance is None else settings.tolerance / 100 * size
    test = LinkTest(volume, min(size, samples.size), samples.noise * samples.size, tolerance, config.verification)
    decomposition = scale_decomposition(config.decomposition, settings.granularity, config.granularity)
    decomposer = Decomposer(test, samples, settings.smallest_part / 100 * size, decomposition)
    is_automatic = settings.refine and is_selected is None
    if is_automatic and settings.link:
        decomposer.link_components()
    is_free = decomposer.is_free(sample_triangles)
    if decomposer.has_free_triangles():
        if settings.refine:
            on_selection = None if is_selected is None else is_selected[volume.mesh.triangle_faces[sample_triangles]]
            proposed = search_part_instances(predictions, size, settings, is_free, on_selection, config)
        else:
            proposed = predictions.get_predicted_parts()
        progress("Cutting parts", 0.55)
        decomposer.cut_parts(proposed)
        progress("Cutting parts", 0.7)
        if settings.link and settings.refine:
            decomposer.link_parts(match_others=is_automatic)
        elif settings.link:
            decomposer.link_without_test()
        else:
            decomposer.add_unlinked_segments()

    parts = sorted(
        decomposer.linker.parts, key=lambda part: (len(part.segments) == 1, -part.segments[0].segment.surface_area)
    )
    is_repeated = any(len(part.segments) > 1 for part in parts)
    notes = [] if is_repeated or not settings.link else [NO_REPEATS_NOTE]
    if len(parts) < 2 and not is_repeated and settings.geometry == "source":
        return Result(Program([]), [], notes=notes)

    progress("Carrying over the look", 0.85)
    built = [_build_part(source, test, part, settings, config.skirts) for part in parts]
    near_misses = [_make_near_miss(source, parts, built, each) for each in decomposer.linker.find_suggestions()]
    if decomposer.debris.surface_triangle_count:
        built.append(_build_segment(source, volume, decomposer.debris, np.eye(4)[None], np.zeros(1), settings, True))
    if settings.geometry == "source":
        built = attach_texture_atlas(source, volume.surface, built, progress)
    worst_error = max(float(np.nanmax(each.part.errors)) for each in built)
    program = Program([each.part for each in built], tolerance=worst_error if tolerance is None else tolerance)
    return Result(program, built, near_misses, notes)


def _build_part(
    source: Source, test: LinkTest, part: LinkedPart, settings: Settings, config: SkirtConfig
) -> MeshedPart:
    segment = part.extended_prototype or part.segments[0].segment
    poses = np.array(part.poses)
    errors = np.array([each.error for each in part.comparisons])
    rim_error = max(each.rim_error for each in part.comparisons)
    if settings.cap and settings.geometry == "source" and rim_error > config.min_gap * test.size:
        length = min(config.length_per_gap * rim_error, test.get_tolerance(segment))
        segment = extend_caps(segment, poses, length, test.volume, config)
    return _build_segment(source, test.volume, segment, poses, errors, settings)


def _build_segment(
    source: Source,
    volume: WindingVolume,
    segment: Segment,
    poses: FloatArray,
    errors: FloatArray,
    settings: Settings,
    is_remainder: bool = False,
) -> MeshedPart:
    """Return the segment as a part in its own frame, with its polygons and each instance's place on the source."""
    count = segment.surface_triangle_count
    triangles = segment.mesh if settings.cap else segment.mesh.select_triangles(np.arange(count))[0]
    mesh, locations = restore_polygons(source.mesh, triangles, count)
    correspondences = []
    if settings.geometry == "source":  # Implicit parts find their own.
        correspondences = compute_instance_correspondences(source, volume.surface, mesh, locations, poses)
    name, axes = (REMAINDER_NAME, np.eye(3)) if is_remainder else ("Part", None)
    part = make_canonical_part(name, mesh, poses, errors, axes)
    return MeshedPart(part, part.mesh or mesh, correspondences, cap_face_count=len(triangles.triangles) - count)


def _make_near_miss(
    source: Source, parts: list[LinkedPart], built: list[MeshedPart], suggestion: Suggestion
) -> NearMiss:
    index = parts.index(suggestion.part)
    replaced = next(index for index, part in enumerate(parts) if part.segments[0].segment is suggestion.segment)
    faces = np.unique(source.mesh.triangle_faces[suggestion.segment.surface.source_triangles])
    return NearMiss(index, suggestion.pose @ built[index].part.matrices[0], suggestion.error, faces, replaced)
