"""2D CSG: circles, squares and triangles on 64 x 64 pixels. Each primitive is one token."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import product

import numpy as np
import torch
from torch import Tensor

from progrip_core.languages.bitmasks import unpack_bits
from progrip_core.languages.csg import CsgLanguage, Expression, Primitive
from progrip_core.languages.grammar import State, Token, TokenProgram
from progrip_core.languages.metrics import CHAMFER_DISTANCE

IMAGE_RESOLUTION = 64
# The kind, the center's x and y from the top left corner, and the radius of the circumscribed circle.
PRIMITIVES = list(product(("circle", "square", "triangle"), range(8, 57, 8), range(8, 57, 8), range(8, 33, 4)))
PRIMITIVE_INDICES = {primitive: index for index, primitive in enumerate(PRIMITIVES)}
FIT_CANDIDATE_COUNT = 16  # Primitives with the best overlap, among which the Chamfer distance decides.


def draw_primitive(kind: str, x: int, y: int, radius: int) -> np.ndarray:
    """Return the pixels (64, 64) whose centers are inside. A triangle is equilateral and points up."""
    centers = np.arange(IMAGE_RESOLUTION) + 0.5
    horizontal, vertical = np.abs(centers - x), centers[:, None] - y
    if kind == "circle":
        return horizontal**2 + vertical**2 <= radius**2
    if kind == "square":
        return np.maximum(horizontal, np.abs(vertical)) <= radius / math.sqrt(2)
    return (vertical <= radius / 2) & (math.sqrt(3) * horizontal <= vertical + radius)


class Csg2d(CsgLanguage):
    """Up to 7 primitives and 6 operators, scored by Chamfer distance."""

    name = "csg2d"
    grid_shape = (IMAGE_RESOLUTION, IMAGE_RESOLUTION)
    max_token_count = 13
    max_primitive_count = 7
    metric = CHAMFER_DISTANCE
    length_penalty = 2e-3
    operator_probabilities = (0.45, 0.15, 0.4)

    def list_transitions(self, state: State) -> dict[Token, State]:
        """Return the tokens that may follow in `state`, each with the state after it."""
        _, depth = state
        primitives = PRIMITIVES if depth < self.max_primitive_count else []
        return dict.fromkeys(primitives, ("node", depth + 1)) | self.list_operator_transitions(depth)

    def group_tokens(self, program: TokenProgram) -> Expression:
        """Return the tokens, since each is a primitive or an operator."""
        return list(program)

    def flatten_expression(self, expression: Expression) -> TokenProgram:
        """Invert `group_tokens`."""
        return tuple(expression)

    def rasterize_primitives(self, primitives: Sequence[Primitive], device: torch.device) -> Tensor:
        """Return the bit-packed images (N, 64, 8) of `primitives`."""
        return torch.from_numpy(self._masks[[PRIMITIVE_INDICES[primitive] for primitive in primitives]]).to(device)

    def sample_primitives(self, count: int, rng: np.random.Generator) -> list[Primitive]:
        """Draw uniformly from the primitives whose circumscribed circles fit in the image."""
        return [PRIMITIVES[index] for index in rng.choice(self._contained_indices, count)]

    def fit_primitives(self, gains: Tensor, initial: Primitive | None, rng: np.random.Generator) -> list[Primitive]:
        """Return the best of all primitives."""
        return [PRIMITIVES[index] for index in (self._pixels @ gains.flatten()).topk(FIT_CANDIDATE_COUNT).indices]

    @cached_property
    def _masks(self) -> np.ndarray:
        return np.packbits([draw_primitive(*primitive) for primitive in PRIMITIVES], axis=-1, bitorder="little")

    @cached_property
    def _pixels(self) -> Tensor:
        return unpack_bits(torch.from_numpy(self._masks)).flatten(1).float()

    @cached_property
    def _contained_indices(self) -> np.ndarray:
        margins = [min(x, y, IMAGE_RESOLUTION - x, IMAGE_RESOLUTION - y) - radius for _, x, y, radius in PRIMITIVES]
        return np.flatnonzero(np.array(margins) >= 0)
