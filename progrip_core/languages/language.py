"""What a shape language must define. The network, the training and the polish use nothing else."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from progrip_core.errors import ProgripError
from progrip_core.languages.fitted_program import Solid
from progrip_core.languages.grammar import UNREACHABLE, Grammar, State, Token, TokenProgram
from progrip_core.languages.metrics import IOU, Metric

CPU = torch.device("cpu")


class Language(ABC):
    """A grammar, an executor, a sampler and a text form. A shape is a bool tensor of `grid_shape`."""

    name: str
    grid_shape: tuple[int, ...]  # Two or three sides, each a multiple of 8.
    max_token_count: int
    start_state: State
    metric: Metric = IOU
    length_penalty: float = 2e-4  # The error that one token must remove.

    @abstractmethod
    def list_transitions(self, state: State) -> Mapping[Token, State]:
        """Return the tokens that may follow in `state`, each with the state after it."""

    @abstractmethod
    def execute_programs(self, programs: Sequence[TokenProgram], device: torch.device = CPU) -> Tensor:
        """Return the shapes (N, *grid_shape) of `programs`."""

    @abstractmethod
    def sample_program(self, rng: np.random.Generator) -> TokenProgram:
        """Return a random program for pretraining."""

    @abstractmethod
    def format_program(self, program: TokenProgram) -> str:
        """Return the text form of `program`."""

    @abstractmethod
    def parse_tokens(self, text: str) -> TokenProgram:
        """Invert `format_program`. Raise ProgripError on a syntax error; `parse_program` checks the values."""

    @cached_property
    def grammar(self) -> Grammar:
        """The automaton of `list_transitions`."""
        return Grammar(self.start_state, self.list_transitions, self.max_token_count)

    def parse_program(self, text: str) -> TokenProgram:
        """Return the valid program that `text` describes, or raise ProgripError."""
        program = self.parse_tokens(text)
        self.grammar.validate_program(program)
        return program

    def compute_errors(self, shapes: Tensor, programs: Sequence[TokenProgram]) -> Tensor:
        """Return the error (N,) of each program against its shape in `shapes` (N or 1, *grid_shape)."""
        executed = self.execute_programs(programs, shapes.device)
        return self.metric.compute_errors(shapes.expand_as(executed), executed)

    def compute_score(self, shape: Tensor, program: TokenProgram) -> float:
        """Return the score of one program as it is reported, such as its IoU."""
        return self.metric.convert_to_score(self.compute_errors(shape[None], [program]).item())

    def propose_edits(self, shape: Tensor, program: TokenProgram, rng: np.random.Generator) -> list[TokenProgram]:
        """Return the candidates of one move of the polish: by default, the valid replacements of one random token."""
        grammar = self.grammar
        (indices,), (states,) = grammar.encode_programs([program])
        position = int(rng.integers(len(program)))
        replacements = np.flatnonzero(grammar.completion_lengths[states[position]] < UNREACHABLE)
        next_states = grammar.next_states[states[position], replacements]
        is_valid = np.ones(len(replacements), bool)
        for index in indices[position + 1 :]:
            is_valid &= grammar.completion_lengths[next_states, index] < UNREACHABLE
            next_states = grammar.next_states[next_states, index]
        prefix, suffix = program[:position], program[position + 1 :]
        return [(*prefix, *grammar.decode_program([index]), *suffix) for index in replacements[is_valid]]

    def build_solids(self, program: TokenProgram) -> list[Solid]:
        """Return the primitives and operators that Blender builds, in postfix order and in voxel coordinates."""
        raise ProgripError(f"Programs of {self.name} cannot be built in Blender")
