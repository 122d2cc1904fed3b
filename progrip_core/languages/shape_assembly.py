"""ShapeAssembly: cuboids that are attached to each other, on 32 x 32 x 32 voxels."""

from collections.abc import Sequence
from itertools import islice, zip_longest

import numpy as np
import torch
from torch import Tensor

from progrip_core.errors import ProgripError
from progrip_core.languages import assembly_search
from progrip_core.languages.assembly_layout import (
    AXES,
    FACES,
    GRID_CENTER,
    MAX_COPY_COUNT,
    UV_STEP_COUNT,
    Attachment,
    Cuboid,
    Statement,
    Symmetry,
    apply_symmetry,
    create_bounding_box,
    place_cuboids,
)
from progrip_core.languages.bitmasks import (
    VOXEL_GRID_SHAPE,
    VOXEL_RESOLUTION,
    convert_to_voxel_range,
    pack_columns,
    rasterize_boxes,
    unpack_bits,
)
from progrip_core.languages.box_search import sample_bounding_size
from progrip_core.languages.fitted_program import Solid
from progrip_core.languages.grammar import FINAL_STATE, STOP, State, Token, TokenProgram
from progrip_core.languages.language import CPU, Language
from progrip_core.languages.polish import compute_cell_gains
from progrip_core.languages.syntax import Call, parse_calls

MAX_CUBOID_COUNT = 12
STATEMENT_TOKEN_COUNT = 8  # With one attachment and no symmetry.
NAMES = ("bbox", *(f"c{number}" for number in range(1, MAX_CUBOID_COUNT + 1)))
_SIZES = range(1, VOXEL_RESOLUTION + 1)
_COORDINATES = range(UV_STEP_COUNT + 1)
# The roles with one successor: their tokens (None: the names of the cuboids so far), and the next role.
_ROLES: dict[str, tuple[Sequence[Token] | None, str]] = {
    "bbox x": (_SIZES[1::2], "bbox y"),
    "bbox y": (_SIZES[1::2], "bbox z"),
    "bbox z": (_SIZES[1::2], "statement"),
    "size x": (_SIZES, "size y"),
    "size y": (_SIZES, "size z"),
    "size z": (_SIZES, "placement"),
    "target": (None, "u"),
    "u": (_COORDINATES, "v"),
    "v": (_COORDINATES, "attached"),
    "squeeze target": (None, "second target"),
    "second target": (None, "second u"),
    "second u": (_COORDINATES, "second v"),
    "second v": (_COORDINATES, "placed"),
    "copy count": (range(1, MAX_COPY_COUNT + 1), "step"),
    "step": (_SIZES, "statement"),
}


class ShapeAssembly(Language):
    """A bounding box and up to 12 cuboids, scored by IoU."""

    name = "shapeassembly"
    grid_shape = VOXEL_GRID_SHAPE
    max_token_count = 100
    start_state = ("bbox x", 0)  # With the number of cuboids that were declared.

    def list_transitions(self, state: State) -> dict[Token, State]:
        """Return the tokens that may follow in `state`, each with the state after it."""
        role, count = state
        if role in _ROLES:
            tokens, next_role = _ROLES[role]
            return dict.fromkeys(tokens or NAMES[:count], (next_role, count))
        if role == "placement":
            attachments = {("attach", face): ("target", count) for face in FACES}
            return attachments | {("squeeze", face): ("squeeze target", count) for face in FACES}
        transitions: dict[Token, State] = {}
        if role == "attached":
            transitions["attach"] = ("second target", count)
        if role in ("attached", "placed"):
            transitions |= {("reflect", axis): ("statement", count) for axis in AXES}
            transitions |= {("translate", axis): ("copy count", count) for axis in AXES}
        if count < MAX_CUBOID_COUNT:
            transitions["cuboid"] = ("size x", count + 1)
        return transitions | ({STOP: FINAL_STATE} if count else {})

    def execute_programs(self, programs: Sequence[TokenProgram], device: torch.device = CPU) -> Tensor:
        """Return the voxels (N, 32, 32, 32) of `programs`."""
        return rasterize_assemblies(
            [[cuboid for instances in list_instances(program) for cuboid in instances] for program in programs], device
        )

    def sample_program(self, rng: np.random.Generator) -> TokenProgram:
        """Return a random program."""
        size = sample_bounding_size(rng).tolist()
        statements = assembly_search.sample_statements(create_bounding_box(size), rng)
        while len(program := encode_statements(size, statements)) > self.max_token_count:
            statements.pop()
        return program

    def format_program(self, program: TokenProgram) -> str:
        """Return one call per line."""
        size, statements = decode_statements(program)
        calls = [Call("bbox", size)]
        for name, statement in zip(NAMES[1:], statements, strict=False):
            calls.append(Call("cuboid", (name, *statement.size)))
            target, u, v = statement.attachment
            face = FACES[statement.face]
            if statement.squeeze_target is None:
                calls.append(Call("attach", (name, face, NAMES[target], u, v)))
            else:
                calls.append(Call("squeeze", (name, face, NAMES[target], NAMES[statement.squeeze_target], u, v)))
            if second := statement.second_attachment:
                calls.append(Call("attach", (name, FACES[statement.face ^ 1], NAMES[second.target], *second[1:])))
            if symmetry := statement.symmetry:
                (function, axis), *arguments = _encode_symmetry(symmetry)
                calls.append(Call(function, (name, axis, *arguments)))
        return "".join(f"{call}\n" for call in calls)

    def parse_tokens(self, text: str) -> TokenProgram:
        """Invert `format_program`."""
        calls = parse_calls(text)
        tokens: list[Token] = []
        for previous, (function, arguments) in zip([None, *calls], calls, strict=False):
            if function == "bbox":
                tokens += arguments
            elif function == "cuboid":
                tokens += [function, *arguments[1:]]
            elif function == "attach" and previous and previous.function == "attach":
                tokens += [function, *arguments[2:]]
            else:
                tokens += [(function, *arguments[1:2]), *arguments[2:]]
        program = tuple(tokens)
        self.grammar.validate_program(program)
        for call, expected in zip_longest(calls, parse_calls(self.format_program(program))):
            if call != expected:  # In a name or a face that the tokens imply.
                raise ProgripError(f"Expected {expected}, got {call}")
        return program

    def propose_edits(self, shape: Tensor, program: TokenProgram, rng: np.random.Generator) -> list[TokenProgram]:
        """Refit or delete a random cuboid, or append one, possibly in exchange for another. The others stay."""
        move = rng.choice(["refit", "delete", "append", "exchange", "token"], p=[0.35, 0.1, 0.25, 0.27, 0.03])
        if move == "token":
            return super().propose_edits(shape, program, rng)
        size, statements = decode_statements(program)
        bounding_box, *cuboids = place_cuboids(size, statements)
        entries: list[tuple[Statement, Cuboid | None]] = list(zip(statements, cuboids, strict=True))
        instances = [apply_symmetry(cuboid, item.symmetry) for item, cuboid in zip(statements, cuboids, strict=True)]
        index = int(rng.integers(len(entries)))
        initial = symmetry = None
        insertion_index = len(entries)
        if move == "refit" or (move != "append" and len(entries) == 1):
            move, insertion_index, initial, symmetry = "refit", index, cuboids[index], statements[index].symmetry
            del entries[index]
        elif move != "append" or len(program) + STATEMENT_TOKEN_COUNT > self.max_token_count:
            del entries[index]
            entries = [(assembly_search.remove_target(item, index + 1), cuboid) for item, cuboid in entries]
        else:
            index = len(entries)
        if rng.random() < 0.2:
            size = _measure_bounding_size(shape)
            bounding_box = create_bounding_box(size)

        others = [cuboid for group in instances[:index] + instances[index + 1 :] for cuboid in group]
        remainder, current = rasterize_assemblies([others, [cuboid for group in instances for cuboid in group]], CPU)
        gains = compute_cell_gains(shape, current)
        prefix, placed = assembly_search.reattach_statements(bounding_box, entries[:insertion_index], gains.numpy())
        if move == "delete":
            return [encode_statements(size, prefix)]
        programs = []
        for statement in assembly_search.fit_statements(gains * ~remainder, placed, initial, symmetry, rng):
            edited = [(item, None) for item in (*prefix, statement)] + entries[insertion_index:]
            edited_statements, _ = assembly_search.reattach_statements(bounding_box, edited, gains.numpy())
            programs.append(encode_statements(size, edited_statements))
        return [edited for edited in programs if len(edited) <= self.max_token_count]

    def build_solids(self, program: TokenProgram) -> list[Solid]:
        """Return one box for each statement, with the poses of its copies. There are no operators."""
        solids = []
        for instances in list_instances(program):
            poses = np.tile(np.eye(4), (len(instances), 1, 1))
            poses[:, :3, :3] = [np.eye(3) if cuboid.rotation is None else cuboid.rotation for cuboid in instances]
            poses[:, :3, 3] = [cuboid.center for cuboid in instances]
            solids.append(Solid("box", instances[0].size, poses))
        return solids


def encode_statements(bounding_size: Sequence[int], statements: Sequence[Statement]) -> TokenProgram:
    """Return the tokens of a program."""
    tokens: list[Token] = list(bounding_size)
    for size, face, (target, u, v), second, squeeze_target, symmetry in statements:
        tokens += ["cuboid", *size]
        if squeeze_target is None:
            tokens += [("attach", FACES[face]), NAMES[target], u, v]
        else:
            tokens += [("squeeze", FACES[face]), NAMES[target], NAMES[squeeze_target], u, v]
        if second:
            tokens += ["attach", NAMES[second.target], second.u, second.v]
        if symmetry:
            tokens += _encode_symmetry(symmetry)
    return tuple(tokens)


def decode_statements(program: TokenProgram) -> tuple[tuple[int, ...], list[Statement]]:
    """Invert `encode_statements`."""
    tokens = iter(program)
    bounding_size = tuple(islice(tokens, 3))
    statements: list[Statement] = []
    for token in tokens:
        if token == "cuboid":
            *size, (function, face), name = islice(tokens, 5)
            squeeze_target = NAMES.index(next(tokens)) if function == "squeeze" else None
            attachment = Attachment(NAMES.index(name), next(tokens), next(tokens))
            statements.append(Statement(tuple(size), FACES.index(face), attachment, squeeze_target=squeeze_target))
        elif token == "attach":
            attachment = Attachment(NAMES.index(next(tokens)), next(tokens), next(tokens))
            statements[-1] = statements[-1]._replace(second_attachment=attachment)
        else:
            function, axis = token
            symmetry = Symmetry(AXES.index(axis), *islice(tokens, 2 if function == "translate" else 0))
            statements[-1] = statements[-1]._replace(symmetry=symmetry)
    return bounding_size, statements


def list_instances(program: TokenProgram) -> list[list[Cuboid]]:
    """Return the cuboid of each statement with its copies."""
    size, statements = decode_statements(program)
    cuboids = place_cuboids(size, statements)[1:]
    return [apply_symmetry(cuboid, statement.symmetry) for statement, cuboid in zip(statements, cuboids, strict=True)]


def rasterize_assemblies(assemblies: Sequence[Sequence[Cuboid]], device: torch.device) -> Tensor:
    """Return the union (N, 32, 32, 32) of each list of cuboids."""
    cuboids = [cuboid for assembly in assemblies for cuboid in assembly]
    cuboids.append(create_bounding_box((0, 0, 0)))  # Pads the shorter lists.
    centers = torch.tensor(np.array([cuboid.center for cuboid in cuboids], np.float32), device=device)
    radii = torch.tensor(np.array([cuboid.size for cuboid in cuboids], np.float32), device=device) / 2
    masks = rasterize_boxes(torch.stack(convert_to_voxel_range(centers - radii, centers + radii), 2))
    if rotated := [index for index, cuboid in enumerate(cuboids) if cuboid.rotation is not None]:
        rotations = torch.tensor(np.array([cuboids[index].rotation for index in rotated], np.float32), device=device)
        rows = torch.tensor(rotated, device=device)
        masks[rows] = _rasterize_rotated_boxes(centers[rows], radii[rows], rotations)

    counts = np.array([len(assembly) for assembly in assemblies])
    ranks = np.arange(counts.max())[:, None]
    words = masks.flatten(1).view(torch.int64)
    union = words.new_zeros(len(assemblies), words.shape[1])
    for rows in torch.tensor(np.where(ranks < counts, counts.cumsum() - counts + ranks, len(masks) - 1), device=device):
        union |= words.index_select(0, rows)
    return unpack_bits(union.view(torch.uint8).view(-1, *masks.shape[1:]))


def _rasterize_rotated_boxes(centers: Tensor, radii: Tensor, rotations: Tensor) -> Tensor:
    """Intersect each column of voxels with the three slabs of each box."""
    coordinates = torch.arange(VOXEL_RESOLUTION, device=centers.device) + 0.5
    x, y = ((coordinates - centers[:, axis, None])[:, None] * rotations[:, axis, :, None] for axis in range(2))
    offsets = x[..., None] + y[:, :, None]  # Along each local axis, at the height of the center: (N, 3, 32, 32).
    slopes = rotations[:, 2, :, None, None]
    slopes = torch.where(slopes.abs() < 1e-6, 1e-6, slopes)
    first, second = ((sign * radii[..., None, None] - offsets) / slopes for sign in (-1, 1))
    heights = centers[:, 2, None, None]
    lower, upper = torch.minimum(first, second).amax(1), torch.maximum(first, second).amin(1)
    return pack_columns(*convert_to_voxel_range(heights + lower, heights + upper))


def _encode_symmetry(symmetry: Symmetry) -> list[Token]:
    if symmetry.copy_count:
        return [("translate", AXES[symmetry.axis]), symmetry.copy_count, symmetry.step]
    return [("reflect", AXES[symmetry.axis])]


def _measure_bounding_size(shape: Tensor) -> tuple[int, ...]:
    """Return the size of the smallest centered box around `shape`."""
    offsets = np.argwhere(shape.numpy()) + 0.5 - GRID_CENTER
    return tuple((2 * np.abs(offsets).max(0, initial=0.5) + 1).astype(int).tolist())
