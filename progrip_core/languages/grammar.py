"""A language's grammar as a finite automaton, whose tables mask the network's invalid tokens."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import IntArray

Token = Any  # A keyword, an integer, or a tuple of those.
TokenProgram = tuple[Token, ...]  # Without the stop token.
State = tuple[Any, ...]  # The first item names the role of the next token, which the network is told.
STOP: Token = "stop"
STOP_INDEX = 0
FINAL_STATE: State = ("final",)
FINAL_STATE_INDEX = 0
START_STATE_INDEX = 1
UNREACHABLE = 10_000  # More tokens than any program has.


class Grammar:
    """The states and tokens that are reachable from a start state.

    Attributes:
        tokens: The vocabulary, V.
        next_states: The state index after each state and token, (S, V).
        completion_lengths: The fewest tokens, this one included, with which a program ends from there, (S, V).
        roles: The index of each state's role, (S,).
    """

    def __init__(
        self, start_state: State, list_transitions: Callable[[State], Mapping[Token, State]], max_token_count: int
    ) -> None:
        """Enumerate the automaton breadth first. A program may end where `STOP` leads to `FINAL_STATE`."""
        self.max_token_count = max_token_count
        self.token_indices: dict[Token, int] = {STOP: STOP_INDEX}
        states = [FINAL_STATE, start_state]
        state_indices = {state: index for index, state in enumerate(states)}
        edges = []
        for state_index, state in enumerate(states):  # The list grows during the iteration.
            transitions = {STOP: FINAL_STATE} if state == FINAL_STATE else list_transitions(state)
            for token, next_state in transitions.items():
                if next_state not in state_indices:
                    state_indices[next_state] = len(states)
                    states.append(next_state)
                token_index = self.token_indices.setdefault(token, len(self.token_indices))
                edges.append((state_index, token_index, state_indices[next_state]))
        self.tokens = list(self.token_indices)
        self.roles = np.unique([state[0] for state in states], return_inverse=True)[1]

        sources, token_indices, targets = np.array(edges).T
        self.next_states = np.zeros((len(states), len(self.tokens)), np.int64)
        self.next_states[sources, token_indices] = targets
        self.completion_lengths = np.full_like(self.next_states, UNREACHABLE)
        state_lengths = np.full(len(states), UNREACHABLE)
        state_lengths[FINAL_STATE_INDEX] = 0
        for _ in range(max_token_count + 1):  # Bellman-Ford
            self.completion_lengths[sources, token_indices] = state_lengths[targets] + (token_indices != STOP_INDEX)
            state_lengths = self.completion_lengths.min(1)

    def encode_programs(self, programs: Sequence[TokenProgram]) -> tuple[IntArray, IntArray]:
        """Return the token indices (N, T), padded with at least one stop, and the state (N, T) before each token."""
        indices = np.full((len(programs), max(map(len, programs)) + 1), STOP_INDEX, np.int64)
        for row, program in zip(indices, programs, strict=True):
            row[: len(program)] = [self.token_indices[token] for token in program]
        states = np.full_like(indices, START_STATE_INDEX)
        for position in range(1, indices.shape[1]):
            states[:, position] = self.next_states[states[:, position - 1], indices[:, position - 1]]
        return indices, states

    def decode_program(self, indices: Sequence[int]) -> TokenProgram:
        """Return the tokens of `indices`, without the stop tokens."""
        return tuple(self.tokens[index] for index in indices if index != STOP_INDEX)

    def validate_program(self, program: TokenProgram) -> None:
        """Raise ProgripError unless `program` is a sentence of the grammar."""
        if len(program) > self.max_token_count:
            raise ProgripError(f"The program has {len(program)} tokens, and the maximum is {self.max_token_count}")
        state = START_STATE_INDEX
        for position, token in enumerate(program):
            index = self.token_indices.get(token, STOP_INDEX)
            if index == STOP_INDEX or self.completion_lengths[state, index] >= UNREACHABLE:
                context = " ".join(map(str, program[max(position - 6, 0) : position])) or "the start"
                raise ProgripError(f"{token!r} is out of range or not allowed after {context}")
            state = self.next_states[state, index]
        if self.completion_lengths[state, STOP_INDEX]:
            raise ProgripError("The program is incomplete")
