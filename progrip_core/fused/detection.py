"""Telling a skin from an artist's mesh, without torch.

An artist draws quads, which are long and square-cornered and come in few shapes. What a program leaves is none of that,
even after it was mirrored or subdivided. Triangles count by their area.
"""

import numpy as np

from progrip_core.geometry.labels import count_label_occurrences, hash_rows
from progrip_core.geometry.mesh import Mesh, compute_edge_lengths

FEWEST_TRIANGLES = 1500
SAMPLES = 20_000
MOSTLY = 0.6  # of the area
FINE = 0.04  # the usual longest side, as a share of the size
STUBBY, OBLONG = 2.45, 6  # the longest side over the shortest, which nine triangles in ten stay under
EVEN = 1.5  # a long side over a short one, from triangle to triangle
SQUARE, SELDOM = 0.15, 0.48  # the cosine of a square corner; a third of a decimated mesh's triangles have one by chance
VARIED, ALL_DIFFERENT = 120, 3000  # shapes of triangle


def is_fused_mesh(mesh: Mesh, pieces: np.ndarray) -> bool:
    """`pieces` is the loose piece of each face, numbered from 0."""
    areas = mesh.triangle_areas
    if len(areas) < FEWEST_TRIANGLES or not areas.any():
        return False
    shares, pieces = areas / areas.sum(), pieces[mesh.triangle_faces]
    if shares @ (count_label_occurrences(pieces) >= FEWEST_TRIANGLES / 4) < MOSTLY:
        return False
    is_one_piece = np.bincount(pieces, shares).max() > MOSTLY
    evenly = np.searchsorted(np.cumsum(shares), (np.arange(SAMPLES) + 0.5) / SAMPLES)
    a, b, c = sides = np.sort(compute_edge_lengths(mesh.vertices, mesh.triangles[evenly]) / mesh.size).clip(1e-12).T
    short, usual, long = np.quantile(c, [0.1, 0.5, 0.9])
    length, squares = np.quantile(c / a, 0.9), np.mean(np.abs(a * a + b * b - c * c) < 2 * SQUARE * a * b)
    # The geometric mean of how rare each one's shape is: n, if there are n shapes that cover equal areas.
    shapes = np.exp(
        np.log(SAMPLES / count_label_occurrences(hash_rows(*np.rint(np.log(sides) * 2000).astype(np.int64)))).mean()
    )

    is_decimated = squares < SELDOM and shapes > VARIED and (is_one_piece or length < OBLONG)
    is_remeshed = usual < FINE and (length < STUBBY or long < EVEN * short)
    is_sculpted = usual < FINE and shapes > ALL_DIFFERENT and length < OBLONG and is_one_piece
    return bool(is_decimated or is_remeshed or is_sculpted)
