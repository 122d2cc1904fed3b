"""Inference of a shape program from a mesh."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import numpy as np

from progrip_core.errors import ProgripError
from progrip_core.exact.diagnosis import explain_missing_links
from progrip_core.exact.matcher import ExactMatcher
from progrip_core.fused.detection import is_fused_mesh
from progrip_core.fused.prediction_cache import PREDICTION_CACHE
from progrip_core.geometry.arrays import IntArray
from progrip_core.geometry.labels import group_indices, relabel_consecutive
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.winding import WindingVolume
from progrip_core.patterns.detection import detect_patterns
from progrip_core.pipeline.pivots import attach_pivots
from progrip_core.result import ProgressCallback, Result, Source
from progrip_core.settings import Settings
from progrip_core.validation import validate_settings, validate_source

# Fractions of the progress bar.
_IMPLICIT_START = 0.5
_FUSED_START = 0.1
_SEARCH_END = 0.9

_VolumeFactory = Callable[[Mesh], WindingVolume]


def infer(
    source: Source, settings: Settings | None = None, progress: ProgressCallback = lambda stage, fraction: None
) -> Result:
    """Decompose a mesh into parts with linked instances.

    Loose components are matched first. Of the remaining faces, each fused object goes to the network, and the others
    to the search for welded instances. With implicit geometry, a latent is then fitted to each part. Without
    `settings.link`, nothing is matched, and each component of an object that is not fused becomes a part.

    Args:
        source: Mesh or point cloud.
        settings: Inference settings; the defaults if None.
        progress: Called with the name of the current stage and the completed fraction of all work.

    Raises:
        ProgripError: If `source` or `settings` is invalid.
    """
    result = infer_parts(source, settings, progress)
    return replace(result, program=detect_patterns(result.program, [meshed.mesh for meshed in result.built]))


def infer_parts(
    source: Source, settings: Settings | None = None, progress: ProgressCallback = lambda stage, fraction: None
) -> Result:
    """Run `infer` without pattern detection, for the add-on, which detects the patterns of the built objects."""
    settings = settings or Settings()
    validate_settings(settings)
    validate_source(source)
    is_implicit = settings.geometry == "implicit"
    has_faces = len(source.mesh.corners) > 0
    if not (has_faces or is_implicit):
        raise ProgripError("The mesh has no faces. A point cloud can only be rebuilt with implicit geometry")

    timer = _StageTimer(progress)
    source_end = _IMPLICIT_START if is_implicit else 1.0
    result = None
    volume = None
    if has_faces:
        source_progress = _rescale_progress(timer.report_progress, 0, source_end)
        source_progress("Preparing the mesh", 0)
        matcher = ExactMatcher(source, settings)
        get_volume = lru_cache(1)(WindingVolume)  # If the model is one fused mesh, both stages use the same volume.
        if settings.refine or not is_implicit:
            result = _find_source_parts(matcher, get_volume, source_progress)
        if is_implicit:
            volume = get_volume(matcher.compact_mesh)
    if result is None or is_implicit:
        from progrip_core.implicit.pipeline import build_implicit_result  # Imports torch.

        implicit_progress = _rescale_progress(timer.report_progress, source_end, 1)
        result = build_implicit_result(source, volume, result, settings, implicit_progress)
    PREDICTION_CACHE.end_run()
    result = attach_pivots(result)
    timer.record_elapsed_time()
    return replace(result, seconds=timer.stage_seconds)


def find_instances_of_faces(source: Source, faces: IntArray, settings: Settings | None = None) -> Result:
    """Find every exact instance of `faces` (N,). They are instance 0 of part 0, and unmatched faces are remainder."""
    settings = settings or Settings()
    validate_settings(settings)
    validate_source(source)
    faces = np.unique(faces)
    if not len(faces):
        raise ProgripError("Select some faces first")
    face_count = len(source.mesh.face_sizes)
    if faces.dtype.kind not in "iu" or faces[0] < 0 or faces[-1] >= face_count:
        raise ProgripError(
            f"The selection has faces that the mesh does not have: faces must be integers from 0 to {face_count - 1}, "
            f"got {faces[0]} to {faces[-1]}"
        )
    matcher = ExactMatcher(source, settings)
    matcher.match_selected_faces(faces.astype(np.int64))
    return matcher.build_result()


def is_fused_object(matcher: ExactMatcher, faces: IntArray) -> bool:
    """Test whether the object with these faces is a fused mesh, such as a scan, which needs the network."""
    return is_fused_mesh(matcher.extract_welded_mesh(faces), relabel_consecutive(matcher.face_components[faces]))


class _StageTimer:
    """Forwards progress reports, and charges the time between two reports to the stage of the first."""

    def __init__(self, progress: ProgressCallback) -> None:
        self.stage_seconds: dict[str, float] = {}
        self._progress = progress
        self._stage = ""
        self._start_time = time.perf_counter()

    def report_progress(self, stage: str, fraction: float) -> None:
        self.record_elapsed_time()
        self._stage = stage
        self._progress(stage, fraction)

    def record_elapsed_time(self) -> None:
        now = time.perf_counter()
        if self._stage:
            self.stage_seconds[self._stage] = self.stage_seconds.get(self._stage, 0) + now - self._start_time
        self._start_time = now


def _rescale_progress(progress: ProgressCallback, start: float, end: float) -> ProgressCallback:
    """Return a callback that maps fractions from 0 to 1 onto the interval from `start` to `end`."""
    return lambda stage, fraction: progress(stage, start + (end - start) * fraction)


def _find_source_parts(matcher: ExactMatcher, get_volume: _VolumeFactory, progress: ProgressCallback) -> Result:
    """Run the stages that keep the source geometry: loose, fused and welded."""
    settings = matcher.settings
    loose_end = _SEARCH_END if settings.find == "loose" else _FUSED_START
    if settings.refine and settings.link:
        progress("Finding loose copies", 0)
        matcher.match_loose_components(lambda fraction: progress("Finding loose copies", loose_end * fraction))
        matcher.find_near_misses()

    fused_results = []
    if settings.find == "all" or not settings.refine:
        needs_welded_search = matcher.is_unassigned.copy()
        fused_progress = _rescale_progress(progress, _FUSED_START, _SEARCH_END)
        for object_faces in group_indices(matcher.face_objects):
            faces = matcher.select_unexplained_faces(object_faces)
            if len(faces) and (not settings.refine or is_fused_object(matcher, object_faces)):
                fused_results.append(_run_fused_stage(matcher, faces, get_volume, fused_progress))
                needs_welded_search[faces] = False
        if settings.link and needs_welded_search.any():
            welded_progress = _rescale_progress(progress, _SEARCH_END if fused_results else loose_end, _SEARCH_END)
            welded_progress("Finding welded copies", 0)
            matcher.match_welded_regions(
                np.flatnonzero(needs_welded_search), lambda fraction: welded_progress("Finding welded copies", fraction)
            )
    progress("Placing parts", _SEARCH_END)
    if not settings.link and matcher.is_unassigned.any():
        matcher.separate_components(np.flatnonzero(matcher.is_unassigned))
    result = matcher.build_result(fused_results)
    is_unlinked = all(len(part.translations) == 1 for part in result.program.parts)
    if settings.link and is_unlinked and not fused_results:  # The fused stage gives its own explanation.
        return replace(result, notes=[*result.notes, explain_missing_links(matcher, result)])
    return result


def _run_fused_stage(
    matcher: ExactMatcher, faces: IntArray, get_volume: _VolumeFactory, progress: ProgressCallback
) -> Result:
    """Find parts with the network on `faces` of one object. The faces become assigned unless it finds none."""
    progress("Loading the network", 0)
    from progrip_core.fused.pipeline import find_fused_parts  # Imports torch.

    def find_parts(source: Source) -> Result:
        progress("Proposing parts", 0)
        model_size = matcher.tolerance.model_size
        return find_fused_parts(source, model_size, matcher.settings, progress, winding_volume=get_volume(source.mesh))

    return matcher.delegate_faces(faces, find_parts)
