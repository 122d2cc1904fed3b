"""3D CSG: axis-aligned boxes and ellipsoids on 32 x 32 x 32 voxels.

A primitive is its kind and the six planes that bound it: the lower and upper x, then y, then z, each from 1 to 31.
"""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from progrip_core.geometry.arrays import IntArray
from progrip_core.languages.bitmasks import (
    VOXEL_GRID_SHAPE,
    VOXEL_RESOLUTION,
    convert_to_voxel_range,
    pack_columns,
    rasterize_boxes,
)
from progrip_core.languages.box_search import MAX_PLANE, MIN_PLANE, find_best_box, sample_bounding_size, sample_boxes
from progrip_core.languages.csg import OPERATORS, CsgLanguage, Expression, Primitive
from progrip_core.languages.fitted_program import Solid
from progrip_core.languages.grammar import State, Token, TokenProgram

KINDS = ("box", "ellipsoid")
PLANE_COUNT = 6
BOX_PROBABILITY = 0.7  # In a random program.
ELLIPSOID_FIT_PROBABILITY = 0.3  # That the polish also tries an ellipsoid where there is none.
ELLIPSOID_STEP_COUNT = 4
_PLANE_STEPS = np.eye(PLANE_COUNT, dtype=np.int64)
_UNIT_STEPS = np.vstack([_PLANE_STEPS, _PLANE_STEPS[1::2] + _PLANE_STEPS[::2], _PLANE_STEPS[1::2] - _PLANE_STEPS[::2]])
# No change, moving one plane, and shifting or growing along one axis.
ELLIPSOID_STEPS = np.vstack([0 * _UNIT_STEPS[:1], _UNIT_STEPS, -_UNIT_STEPS, 3 * _PLANE_STEPS, -3 * _PLANE_STEPS])


class Csg3d(CsgLanguage):
    """Up to 12 primitives of 7 tokens each and 11 operators, scored by IoU."""

    name = "csg3d"
    grid_shape = VOXEL_GRID_SHAPE
    max_token_count = 100
    max_primitive_count = 12
    operator_probabilities = (0.7, 0.08, 0.22)

    def list_transitions(self, state: State) -> dict[Token, State]:
        """Return the tokens that may follow in `state`, each with the state after it."""
        if state[0] == "node":
            depth = state[1]
            kinds = KINDS if depth < self.max_primitive_count else ()
            return dict.fromkeys(kinds, ("lower 0", depth, 0)) | self.list_operator_transitions(depth)
        if state[0].startswith("lower"):
            _, depth, axis = state
            return {plane: (f"upper {axis}", depth, axis, plane) for plane in range(MIN_PLANE, MAX_PLANE)}
        _, depth, axis, lower = state
        next_state = (f"lower {axis + 1}", depth, axis + 1) if axis < 2 else ("node", depth + 1)
        return dict.fromkeys(range(lower + 1, MAX_PLANE + 1), next_state)

    def group_tokens(self, program: TokenProgram) -> Expression:
        """Return `program` with the 7 tokens of each primitive in one tuple."""
        tokens = iter(program)
        return [token if token in OPERATORS else (token, *islice(tokens, PLANE_COUNT)) for token in tokens]

    def flatten_expression(self, expression: Expression) -> TokenProgram:
        """Invert `group_tokens`."""
        return tuple(token for node in expression for token in ([node] if node in OPERATORS else node))

    def rasterize_primitives(self, primitives: Sequence[Primitive], device: torch.device) -> Tensor:
        """Return the bit-packed voxels (N, 32, 32, 4) of `primitives`."""
        planes = torch.tensor([primitive[1:] for primitive in primitives], device=device)
        masks = rasterize_boxes(planes.view(-1, 3, 2))
        if ellipsoids := [index for index, primitive in enumerate(primitives) if primitive[0] == "ellipsoid"]:
            rows = torch.tensor(ellipsoids, device=device)
            masks[rows] = pack_columns(*compute_ellipsoid_columns(planes[rows]))
        return masks

    def sample_primitives(self, count: int, rng: np.random.Generator) -> list[Primitive]:
        """Draw primitives within one random, centered bounding box, as a normalized shape has."""
        planes = sample_boxes(sample_bounding_size(rng), 2, count // 2, rng)[::-1]
        kinds = np.where(rng.random(count) < BOX_PROBABILITY, *KINDS).tolist()
        return [(kind, *row) for kind, row in zip(kinds, planes.reshape(count, -1).tolist(), strict=True)]

    def fit_primitives(self, gains: Tensor, initial: Primitive | None, rng: np.random.Generator) -> list[Primitive]:
        """Return the best box, and sometimes an ellipsoid."""
        initial_planes = np.array(initial[1:]) if initial else None
        box = find_best_box(gains, rng, initial_planes).ravel()
        primitives = [("box", *box.tolist())]
        if initial_planes is not None and initial and initial[0] == "ellipsoid":
            primitives.append(("ellipsoid", *fit_ellipsoid(gains, initial_planes).tolist()))
        elif rng.random() < ELLIPSOID_FIT_PROBABILITY:
            grown = (box + np.tile([-1, 1], 3)).clip(MIN_PLANE, MAX_PLANE)
            primitives.append(("ellipsoid", *fit_ellipsoid(gains, grown).tolist()))
        return primitives

    def build_solids(self, program: TokenProgram) -> list[Solid]:
        """Return one solid for each primitive and operator."""
        return [Solid(node) if node in OPERATORS else _build_primitive(node) for node in self.group_tokens(program)]


def compute_ellipsoid_columns(planes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the start and end z indices (N, 32, 32) of the ellipsoids that are inscribed in `planes` (N, 6)."""
    centers = (planes[:, 1::2] + planes[:, ::2]) / 2
    radii = (planes[:, 1::2] - planes[:, ::2]) / 2
    coordinates = torch.arange(VOXEL_RESOLUTION, device=planes.device) + 0.5
    squares = ((coordinates - centers[:, :2, None]) / radii[:, :2, None]).square()
    half_heights = (1 - squares[:, 0, :, None] - squares[:, 1, None]).clamp_min(0).sqrt() * radii[:, 2, None, None]
    return convert_to_voxel_range(centers[:, 2, None, None] - half_heights, centers[:, 2, None, None] + half_heights)


def fit_ellipsoid(gains: Tensor, planes: IntArray) -> IntArray:
    """Climb from `planes` (6,) toward an ellipsoid whose voxels have a higher sum of `gains` (32, 32, 32)."""
    column_sums = pad(gains.cumsum(2), (1, 0))
    for _ in range(ELLIPSOID_STEP_COUNT):
        candidates = (planes + ELLIPSOID_STEPS).clip(MIN_PLANE, MAX_PLANE)
        candidates = candidates[(candidates[:, ::2] < candidates[:, 1::2]).all(1)]
        starts, ends = (bound.permute(1, 2, 0) for bound in compute_ellipsoid_columns(torch.from_numpy(candidates)))
        best = int((column_sums.gather(2, ends) - column_sums.gather(2, starts)).sum((0, 1)).argmax())
        if best == 0:
            break
        planes = candidates[best]
    return planes


def _build_primitive(primitive: Primitive) -> Solid:
    lower, upper = np.reshape(primitive[1:], (3, 2)).T.astype(float)
    poses = np.eye(4)[None]
    poses[0, :3, 3] = (lower + upper) / 2
    return Solid(primitive[0], upper - lower, poses)
