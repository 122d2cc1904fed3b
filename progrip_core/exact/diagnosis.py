"""The explanation that a user gets when exact matching links nothing."""

import numpy as np

from progrip_core.exact.matcher import ExactMatcher
from progrip_core.result import Result

EQUAL_VOLUME_TOLERANCE = 1e-3  # Relative; an inside-out instance has the negated volume of its counterpart.


def explain_missing_links(matcher: ExactMatcher, result: Result) -> str:
    """Return why `result` has no part with several instances, and which settings could change that."""
    settings = matcher.settings
    component_count = len(np.unique(matcher.face_components))
    percent = 100 * matcher.tolerance.length / matcher.tolerance.model_size if matcher.tolerance.model_size else 0
    if component_count == 1:
        reason = "the mesh is one connected piece"
    else:
        reason = f"no two of its {component_count:,} pieces match within the tolerance of at most {percent:.2g}%"
    if settings.find == "all":
        reason += ", and no welded repeat was found"
    sentences = [f"Nothing is linked: {reason}."]
    if result.near_misses:
        error = min(near_miss.error for near_miss in result.near_misses)
        sentences.append(f"The closest copy differs by {100 * error / matcher.tolerance.model_size:.2g}%.")
    if settings.find == "loose":
        sentences.append("Set Search to Everywhere (--find all) to find welded copies.")
    if settings.smallest_part:
        sentences.append(f"Pieces below Smallest Part ({settings.smallest_part:g}%) were not compared.")
    if not settings.inside_out and _has_inside_out_pair(matcher):
        sentences.append("Some pieces face inward: Flip Inside-Out Copies (--flip-inside-out) may link them.")
    return " ".join(sentences)


def _has_inside_out_pair(matcher: ExactMatcher) -> bool:
    """Return whether two unmatched components enclose opposite volumes."""
    volumes = np.array([group.prototype.surface.signed_volume for group in matcher.singletons])
    volumes = volumes[np.abs(volumes) > matcher.tolerance.length**3]
    volumes = volumes[np.argsort(np.abs(volumes))]
    return bool((np.abs(volumes[1:] + volumes[:-1]) < EQUAL_VOLUME_TOLERANCE * np.abs(volumes[1:])).any())
