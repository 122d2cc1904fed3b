"""What 2D and 3D constructive solid geometry share: postfix expressions of primitives and three Boolean operators."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from textwrap import indent
from typing import Any

import numpy as np
import torch
from torch import Tensor

from progrip_core.errors import ProgripError
from progrip_core.languages.bitmasks import unpack_bits
from progrip_core.languages.grammar import FINAL_STATE, STOP, State, Token, TokenProgram
from progrip_core.languages.language import CPU, Language
from progrip_core.languages.polish import compute_cell_gains
from progrip_core.languages.syntax import Call, parse_calls

Primitive = tuple[Any, ...]  # Its kind, and then its integers.
Expression = list[Any]  # Primitives and operator names, in postfix order.
OPERATORS = {
    "union": lambda first, second: first | second,
    "intersection": lambda first, second: first & second,
    "difference": lambda first, second: first & ~second,
}
MIN_OPERAND_EFFECT = 0.04  # In a random program, the fraction of a result's cells that each operand must change.
SUBTREE_PROBABILITY = 0.15  # That an operand in a random program has two primitives.
HOLE: Primitive = ("hole",)  # The primitive that a move of the polish fits.


class CsgLanguage(Language):
    """A CSG language, given its primitives."""

    start_state = ("node", 0)  # With the depth of the stack.
    max_primitive_count: int
    operator_probabilities: tuple[float, float, float]  # In a random program, in the order of OPERATORS.

    @abstractmethod
    def group_tokens(self, program: TokenProgram) -> Expression:
        """Return `program` with the tokens of each primitive in one tuple."""

    @abstractmethod
    def flatten_expression(self, expression: Expression) -> TokenProgram:
        """Invert `group_tokens`."""

    @abstractmethod
    def rasterize_primitives(self, primitives: Sequence[Primitive], device: torch.device) -> Tensor:
        """Return the bit-packed shapes of `primitives`."""

    @abstractmethod
    def sample_primitives(self, count: int, rng: np.random.Generator) -> list[Primitive]:
        """Return an even `count` of random primitives. A program uses the last ones first."""

    @abstractmethod
    def fit_primitives(self, gains: Tensor, initial: Primitive | None, rng: np.random.Generator) -> list[Primitive]:
        """Return primitives whose cells have a high sum of `gains` (*grid_shape). `initial` is the one to replace."""

    def list_operator_transitions(self, depth: int) -> dict[Token, State]:
        """Return the operators, or the stop token, that may follow with `depth` shapes on the stack."""
        if depth > 1:
            return dict.fromkeys(OPERATORS, ("node", depth - 1))
        return {STOP: FINAL_STATE} if depth else {}

    def execute_programs(self, programs: Sequence[TokenProgram], device: torch.device = CPU) -> Tensor:
        """Return the shapes (N, *grid_shape) of `programs`."""
        return self._evaluate_expressions(list(map(self.group_tokens, programs)), device)

    def sample_program(self, rng: np.random.Generator) -> TokenProgram:
        """Grow a random expression, and reject each operand that has almost no effect."""
        primitive_count = int(rng.integers(1, self.max_primitive_count + 1))
        primitives = self.sample_primitives(2 * primitive_count, rng)
        # A Python integer is the fastest bit set for one small shape.
        masks = [int.from_bytes(mask.tobytes()) for mask in self.rasterize_primitives(primitives, CPU).numpy()]
        operands = [([primitive], mask) for primitive, mask in zip(primitives, masks, strict=True) if mask]
        operators = rng.choice(list(OPERATORS), len(primitives), p=self.operator_probabilities).tolist()
        expression, mask = operands.pop()
        while operands and (remaining_count := primitive_count - (len(expression) + 1) // 2):
            operand = operands.pop()
            if operands and remaining_count > 1 and rng.random() < SUBTREE_PROBABILITY:
                operand = _combine_operands(operand, operands.pop(), operators.pop())
            expression, mask = _combine_operands((expression, mask), operand, operators.pop())
        return self.flatten_expression(expression)

    def format_program(self, program: TokenProgram) -> str:
        """Return nested calls. `union(a, b, c)` stands for `union(union(a, b), c)`, and so for each operator."""
        stack: list[Call] = []
        for node in self.group_tokens(program):
            if node in OPERATORS:
                second, first = stack.pop(), stack.pop()
                stack.append(Call(node, (*(first.arguments if first.function == node else [first]), second)))
            else:
                stack.append(Call(node[0], node[1:]))
        return _format_call(stack[0]) + "\n"

    def parse_tokens(self, text: str) -> TokenProgram:
        """Invert `format_program`."""
        calls = parse_calls(text)
        if len(calls) != 1:
            raise ProgripError(f"A {self.name} program is one expression, got {len(calls)}")
        expression = _convert_to_postfix(calls[0])
        program = self.flatten_expression(expression)
        if self.group_tokens(program) != expression:
            raise ProgripError(f"A primitive of the {self.name} program has the wrong number of arguments")
        return program

    def propose_edits(self, shape: Tensor, program: TokenProgram, rng: np.random.Generator) -> list[TokenProgram]:
        """Refit or delete a random primitive, or insert one, possibly in exchange for another."""
        expression = self.group_tokens(program)
        leaves = [index for index, node in enumerate(expression) if node not in OPERATORS]
        leaf = leaves[rng.integers(len(leaves))]
        move = rng.choice(["refit", "delete", "insert", "exchange"], p=[0.4, 0.1, 0.25, 0.25])
        initial = None
        if move == "refit" or (move != "insert" and len(leaves) == 1):
            initial, expression[leaf] = expression[leaf], HOLE
        elif move == "delete":
            return [self.flatten_expression(_delete_leaf(expression, index)) for index in leaves]
        else:
            if move == "exchange" or len(leaves) == self.max_primitive_count:
                expression = _delete_leaf(expression, leaf)
            position = len(expression) if rng.random() < 0.6 else 1 + rng.integers(len(expression))
            expression[position:position] = [HOLE, list(OPERATORS)[rng.choice(3, p=[0.6, 0.1, 0.3])]]

        position = expression.index(HOLE)
        prefix, suffix = expression[:position], expression[position + 1 :]
        # The expression is a Boolean function of the hole, so two evaluations give its effect on every cell.
        inside, outside, current = self._evaluate_expressions(
            [[*prefix, True, *suffix], [*prefix, False, *suffix], self.group_tokens(program)], CPU
        )
        gains = compute_cell_gains(shape, current) * (inside.float() - outside.float())
        return [self.flatten_expression([*prefix, item, *suffix]) for item in self.fit_primitives(gains, initial, rng)]

    def _evaluate_expressions(self, expressions: list[Expression], device: torch.device) -> Tensor:
        """Evaluate each distinct subexpression once, in batches of one height. True and False are full and empty."""
        leaves = dict.fromkeys(node for expression in expressions for node in expression if isinstance(node, tuple))
        node_indices: dict[Any, int] = {node: index for index, node in enumerate([False, True, *leaves])}
        batches = defaultdict(list)
        roots = []
        for expression in expressions:
            stack = []
            for node in expression:
                height = 0
                if node in OPERATORS:
                    (second, second_height), (first, first_height) = stack.pop(), stack.pop()
                    height = 1 + max(first_height, second_height)
                    node = (node, first, second)
                    if node not in node_indices:
                        node_indices[node] = len(node_indices)
                        batches[height, node[0]].append((node_indices[node], first, second))
                stack.append((node_indices[node], height))
            roots.append(stack[0][0])

        primitive_masks = self.rasterize_primitives(list(leaves), device)
        masks = primitive_masks.new_zeros(len(node_indices), *primitive_masks.shape[1:])
        masks[1] = 255
        masks[2 : 2 + len(leaves)] = primitive_masks
        words = masks.flatten(1).view(torch.int64)
        for (_, operator), rows in sorted(batches.items()):
            results, firsts, seconds = torch.tensor(rows, device=device).T
            operands = words.index_select(0, firsts), words.index_select(0, seconds)
            words.index_copy_(0, results, OPERATORS[operator](*operands))
        return unpack_bits(masks.index_select(0, torch.tensor(roots, device=device)))


def _combine_operands(
    first: tuple[Expression, int], second: tuple[Expression, int], operator: str
) -> tuple[Expression, int]:
    """Apply `operator` to two expressions with their bit sets, or return `first` if one of them has little effect."""
    mask = OPERATORS[operator](first[1], second[1])
    effect = min((mask ^ first[1]).bit_count(), (mask ^ second[1]).bit_count(), mask.bit_count())
    if effect <= MIN_OPERAND_EFFECT * max(mask.bit_count(), first[1].bit_count()):
        return first
    if operator != "difference" and second[1].bit_count() > first[1].bit_count() and len(first[0]) == 1:
        first, second = second, first  # A canonical order is easier to learn.
    return [*first[0], *second[0], operator], mask


def _delete_leaf(expression: Expression, leaf: int) -> Expression:
    """Remove the primitive at index `leaf` and the operator that consumes it."""
    depths = np.cumsum([-1 if node in OPERATORS else 1 for node in expression[leaf + 1 :]])
    parent = leaf + 1 + int(np.argmax(depths <= 0))
    return [node for index, node in enumerate(expression) if index not in (leaf, parent)]


def _format_call(call: Call) -> str:
    if call.function not in OPERATORS:
        return str(call)
    operands = "".join(f"{_format_call(operand)},\n" for operand in call.arguments)
    return f"{call.function}(\n{indent(operands, '  ')})"


def _convert_to_postfix(call: Any) -> Expression:
    if not isinstance(call, Call):
        raise ProgripError(f"Expected a primitive or an operator, got {call}")
    if call.function not in OPERATORS:
        return [(call.function, *call.arguments)]
    if len(call.arguments) < 2:
        raise ProgripError(f"{call.function} needs at least 2 operands, got {len(call.arguments)}")
    first, *others = map(_convert_to_postfix, call.arguments)
    return first + [node for operand in others for node in (*operand, call.function)]
