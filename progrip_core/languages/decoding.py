"""Batched beam search and sampling, with cached keys and values."""

import math

import torch
from torch import Tensor

from progrip_core.languages.grammar import FINAL_STATE_INDEX, START_STATE_INDEX, STOP_INDEX, TokenProgram
from progrip_core.languages.network import ProgramDecoder, RecognitionNetwork
from progrip_core.languages.polish import select_best_program

DEFAULT_BEAM_WIDTH = 10  # As in the paper's evaluation.
STOP_PENALTY = 1e4  # In a beam search, it defers the stop token until the grammar allows no other.


@torch.no_grad()
def decode_programs(
    decoder: ProgramDecoder, memory: Tensor, beam_width: int = 1, is_sampled: bool = False
) -> list[list[TokenProgram]]:
    """Return programs for each row of `memory`.

    With a `beam_width` of 1, that is one program: the greedy one, or if `is_sampled` a sample of the decoder.
    A wider beam returns every hypothesis that was a complete program at any step, and continues it regardless.
    Finished hypotheses would fill the beam, and self-training on them would shorten the programs round by round.
    """
    grammar = decoder.grammar
    device = memory.device
    input_embeddings, output_embeddings = decoder.compute_embeddings()
    memories = decoder.project_memory(memory)
    summaries = memory[:, :1]
    active_rows = torch.arange(len(memory), device=device)
    # One hypothesis per row at first, and then `beam_width`: (rows, hypotheses, ...).
    scores = torch.zeros(len(memory), 1, device=device)
    states = torch.full((len(memory), 1), START_STATE_INDEX, device=device)
    sequences = torch.full((len(memory), 1, 1), STOP_INDEX, device=device)
    caches = None
    results: list[dict[TokenProgram, None]] = [{} for _ in memory]
    while len(active_rows):
        inputs = (input_embeddings[sequences[..., -1]] + summaries).flatten(0, 1)[:, None]
        log_probabilities, caches = decoder(inputs, states.reshape(-1, 1), memories, output_embeddings, caches)
        if beam_width > 1:
            log_probabilities[..., STOP_INDEX] -= STOP_PENALTY
        totals = (scores[..., None] + log_probabilities.view(*scores.shape, -1)).flatten(1)
        row_starts = scores.shape[1] * torch.arange(len(scores), device=device)[:, None]
        if is_sampled:
            cumulative = totals.softmax(1).cumsum(1)
            choices = (cumulative <= torch.rand_like(scores) * cumulative[:, -1:]).sum(1, keepdim=True)
        else:
            scores, choices = totals.topk(min(beam_width, totals.shape[1]))
            # Where the grammar allows fewer continuations than `beam_width`, the others repeat the best one.
            choices = torch.where(scores > -math.inf, choices, choices[:, :1])
        parents = row_starts + choices // len(grammar.tokens)
        tokens = choices % len(grammar.tokens)
        states = decoder.next_states[states.flatten()[parents], tokens]
        sequences = torch.cat([sequences.flatten(0, 1)[parents], tokens[..., None]], 2)

        is_final = states == FINAL_STATE_INDEX
        is_result = (decoder.completion_lengths[states, STOP_INDEX] == 0) & ~is_final if beam_width > 1 else is_final
        result_rows = active_rows[:, None].expand_as(states)[is_result].tolist()
        for row, indices in zip(result_rows, sequences[is_result].tolist(), strict=True):
            results[row][grammar.decode_program(indices)] = None
        is_finished = is_final.all(1)
        if is_finished.any():
            kept = (~is_finished).nonzero()[:, 0]
            active_rows, scores, states, sequences, summaries, parents, *memories = (
                values.index_select(0, kept)
                for values in (active_rows, scores, states, sequences, summaries, parents, *memories)
            )
        caches = [cache.index_select(0, parents.flatten()) for cache in caches]
    return list(map(list, results))


@torch.no_grad()
def search_programs(
    network: RecognitionNetwork, shapes: Tensor, beam_width: int = DEFAULT_BEAM_WIDTH
) -> list[TokenProgram]:
    """Return, for each of `shapes` (N, *grid_shape), the program of the beam search that reconstructs it best."""
    beams = decode_programs(network.decoder, network(shapes), beam_width)
    return [select_best_program(network.language, shape, beam)[1] for shape, beam in zip(shapes, beams, strict=True)]
