"""A fourth shape language: centered boxes, stacked from the floor of the grid like the tiers of a cake."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from progrip_core.errors import ProgripError
from progrip_core.languages.fitted_program import Solid
from progrip_core.languages.grammar import FINAL_STATE, STOP, State, Token, TokenProgram
from progrip_core.languages.language import CPU, Language
from progrip_core.languages.syntax import Call, parse_calls

RESOLUTION = 32
MAX_TIER_COUNT = 6
SIDES = range(2, RESOLUTION, 2)  # Even, so that a centered box ends between two voxels.


class Tiers(Language):
    """A program is the floor's height, and then the width, depth and top of each tier."""

    name = "tiers"
    grid_shape = (RESOLUTION,) * 3
    max_token_count = 1 + 3 * MAX_TIER_COUNT
    start_state = ("floor", 0)  # The next token's role, and the height so far.

    def list_transitions(self, state: State) -> dict[Token, State]:
        """Return the tokens that may follow in `state`, each with the state after it."""
        role, height = state
        if role == "floor":
            return {floor: ("first width", floor) for floor in range(1, RESOLUTION - 1)}
        if role == "depth":
            return dict.fromkeys(SIDES, ("top", height))
        if role == "top":
            return {top: ("width", top) for top in range(height + 1, RESOLUTION)}
        stop = {STOP: FINAL_STATE} if role == "width" else {}
        return dict.fromkeys(SIDES, ("depth", height)) | stop

    def execute_programs(self, programs: Sequence[TokenProgram], device: torch.device = CPU) -> Tensor:
        """Return the voxels (N, 32, 32, 32) of `programs`."""
        sides = torch.zeros(len(programs), RESOLUTION, 2)  # The width and depth of each layer.
        for layers, program in zip(sides, programs, strict=True):
            for width, depth, bottom, top in list_tiers(program):
                layers[bottom:top] = torch.tensor([width, depth])
        distances = (torch.arange(RESOLUTION, device=device) + 0.5 - RESOLUTION / 2).abs()
        is_in_x, is_in_y = (2 * distances[:, None, None] < sides.to(device)[:, None]).unbind(3)
        return is_in_x[:, :, None] & is_in_y[:, None]

    def sample_program(self, rng: np.random.Generator) -> TokenProgram:
        """Return random tiers."""
        height_count = rng.integers(2, MAX_TIER_COUNT + 2)
        floor, *tops = sorted(rng.choice(range(1, RESOLUTION), height_count, replace=False).tolist())
        return (floor, *(token for top in tops for token in (*rng.choice(SIDES, 2).tolist(), top)))

    def format_program(self, program: TokenProgram) -> str:
        """Return `floor(height)`, and a line `tier(width, depth, top)` for each tier."""
        tiers = [Call("tier", (width, depth, top)) for width, depth, _, top in list_tiers(program)]
        return "".join(f"{call}\n" for call in [Call("floor", program[:1]), *tiers])

    def parse_tokens(self, text: str) -> TokenProgram:
        """Invert `format_program`."""
        calls = parse_calls(text)
        if [(call.function, len(call.arguments)) for call in calls] != [("floor", 1)] + [("tier", 3)] * (
            len(calls) - 1
        ):
            raise ProgripError("Expected floor(height), and then only tier(width, depth, top)")
        return tuple(token for call in calls for token in call.arguments)

    def build_solids(self, program: TokenProgram) -> list[Solid]:
        """Return one box for each tier."""
        solids = []
        for width, depth, bottom, top in list_tiers(program):
            poses = np.eye(4)[None]
            poses[0, :3, 3] = RESOLUTION / 2, RESOLUTION / 2, (bottom + top) / 2
            solids.append(Solid("box", np.array([width, depth, top - bottom], float), poses))
        return solids


def list_tiers(program: TokenProgram) -> list[tuple[int, int, int, int]]:
    """Return the width, depth, bottom and top of each tier."""
    return list(zip(program[1::3], program[2::3], program[:-1:3], program[3::3], strict=True))
