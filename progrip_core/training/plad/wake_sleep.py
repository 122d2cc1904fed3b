"""The generative model of wake-sleep: kernel density estimates over layouts and over the parts in them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from progrip_core.geometry.arrays import FloatArray, compute_norms
from progrip_core.geometry.transforms import make_affine
from progrip_core.program import Part, Program


@dataclass(frozen=True)
class KDEConfig:
    """Bounds of the kernel bandwidths, in log lengths."""

    min_bandwidth: float = 0.05  # Gives variation even if all programs have equal proportions.
    max_bandwidth: float = 0.2  # Keeps the proportions of a layout plausible.


DEFAULT_KDE_CONFIG = KDEConfig()


class ProgramKDE:
    """Samples a stored layout with new proportions, and fills each box with a part of similar size.

    A few dozen programs are too few to train a generative network.
    """

    def __init__(self, programs: Sequence[Program], config: KDEConfig = DEFAULT_KDE_CONFIG) -> None:
        """Fit to the non-empty `programs`."""
        self.programs = [program for program in programs if program.parts]
        self.parts = [part for program in self.programs for part in program.parts]
        log_extents = np.log([_compute_extents(program) for program in self.programs])
        self.layout_bandwidths = _compute_scott_bandwidths(log_extents).clip(config.min_bandwidth, config.max_bandwidth)
        self.log_part_sizes = np.log(np.sort([part.scale for part in self.parts]))
        self.part_bandwidths = _compute_scott_bandwidths(self.log_part_sizes).clip(config.min_bandwidth)

    def __call__(self, rng: np.random.Generator) -> Program:
        """Sample a program whose longest side equals that of its layout."""
        layout = self.programs[rng.integers(len(self.programs))]
        extents = _compute_extents(layout)
        axis_scales = np.exp(rng.normal(0, self.layout_bandwidths))
        axis_scales /= (axis_scales * extents).max() / extents.max()
        return replace(layout, parts=[self._resample_part(part, axis_scales, rng) for part in layout.parts])

    def _resample_part(self, part: Part, axis_scales: FloatArray, rng: np.random.Generator) -> Part:
        longest_first = np.argsort(-part.scale)
        edges = axis_scales[:, None] * (part.matrices[:, :3, :3] * part.scale)[..., longest_first]
        # Scaling shears a tilted box. QR restores orthogonal axes and keeps the direction of the longest edge.
        axes, triangular = np.linalg.qr(edges)
        axes *= np.sign(triangular.diagonal(axis1=1, axis2=2))[:, None]
        half_extents = compute_norms(edges.swapaxes(1, 2)).mean(0)
        distances = compute_norms((self.log_part_sizes - np.log(np.sort(part.scale))) / self.part_bandwidths)
        donor = self.parts[rng.choice(len(distances), p=softmax(-(distances**2) / 2))]
        donor_axis_order = np.argsort(np.argsort(-donor.scale))  # A latent is valid only on its own axes.
        poses = make_affine(axes[..., donor_axis_order], axis_scales * part.translations)
        return Part.from_matrices(part.name, half_extents[donor_axis_order], poses, part.errors, donor.latent)


def _compute_scott_bandwidths(samples: FloatArray) -> FloatArray:
    """Return the bandwidths (D,) of Scott's rule for `samples` (N, D)."""
    sample_count, dimension_count = samples.shape
    return samples.std(0) * sample_count ** (-1 / (dimension_count + 4))


def _compute_extents(program: Program) -> FloatArray:
    """Return the side lengths (3,) of the axis-aligned box around all instances."""
    centers = np.concatenate([part.translations for part in program.parts])
    half_extents = np.concatenate([np.abs(part.rotations) @ part.scale for part in program.parts])
    return (centers + half_extents).max(0) - (centers - half_extents).min(0)
