"""The recognition network of every language: a convolutional encoder and a transformer decoder."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, scaled_dot_product_attention

from progrip_core.languages.grammar import FINAL_STATE_INDEX, STOP_INDEX, Grammar, Token, TokenProgram
from progrip_core.languages.language import Language

KeysAndValues = Tensor  # (N, length, 2, heads, head width)
FREQUENCY_COUNT = 12
LENGTH_GROUP_SIZE = 16  # Programs of similar length are padded together.
LENGTH_GROUP_TOKEN_COUNT = 1000  # Smaller groups would cost more in overhead than they save in padding.


@dataclass(frozen=True)
class NetworkConfig:
    """The network's size, which a weights file stores."""

    width: int = 64
    head_count: int = 4
    decoder_layer_count: int = 2
    patch_width: int = 32  # Channels after the first convolution.
    summary_width: int = 8  # Channels per cell that enter the summary of the whole shape.


DEFAULT_NETWORK_CONFIG = NetworkConfig()


class PatchConvolution(nn.Module):
    """A 2D or 3D convolution whose stride is its kernel size, as one matrix product, which a CPU runs far faster."""

    def __init__(self, dimension_count: int, input_width: int, output_width: int, kernel_size: int) -> None:
        """Create the convolution."""
        super().__init__()
        self.kernel_size = kernel_size
        self.linear = nn.Linear(input_width * kernel_size**dimension_count, output_width)

    def forward(self, grid: Tensor) -> Tensor:
        """Convolve `grid` (N, *sides, channels), which may hold integers."""
        dimensions = range(1, grid.dim() - 1)
        for dimension in dimensions:
            grid = grid.unfold(dimension, self.kernel_size, self.kernel_size)
        return self.linear(grid.flatten(dimensions.stop).float())


class Attention(nn.Module):
    """Pre-normalized attention whose keys and values are computed separately, so that they can be cached."""

    def __init__(self, config: NetworkConfig, key_head_count: int) -> None:
        """Share each of `key_head_count` heads of keys and values among several query heads."""
        super().__init__()
        self.head_width = config.width // config.head_count
        self.norm = nn.LayerNorm(config.width)
        self.query = nn.Linear(config.width, config.width)
        self.key_value = nn.Linear(config.width, 2 * key_head_count * self.head_width, bias=False)
        self.output = nn.Linear(config.width, config.width, bias=False)

    def project_context(self, context: Tensor) -> KeysAndValues:
        """Return the keys and values of normalized features (N, length, width)."""
        return self.key_value(context).unflatten(2, (2, -1, self.head_width))

    def forward(self, normalized: Tensor, context: KeysAndValues, is_causal: bool = False) -> Tensor:
        """Attend from (N * K, T, width). Each K consecutive rows share one row of `context`."""
        keys, values = context.permute(2, 0, 3, 1, 4)
        head_count = self.query.out_features // self.head_width if is_causal else keys.shape[1]
        # Without a mask, the heads that share their keys are just more queries.
        queries = self.query(normalized).reshape(len(context), -1, head_count, self.head_width).transpose(1, 2)
        attended = scaled_dot_product_attention(queries, keys, values, is_causal=is_causal, enable_gqa=True)
        return self.output(attended.transpose(1, 2).reshape(normalized.shape))


class EncoderLayer(nn.Module):
    """A transformer layer without a mask."""

    def __init__(self, config: NetworkConfig) -> None:
        """Create the layer."""
        super().__init__()
        self.attention = Attention(config, config.head_count)
        self.feedforward = _create_feedforward(config.width, 2 * config.width)

    def forward(self, features: Tensor) -> Tensor:
        """Transform `features` (N, length, width)."""
        normalized = self.attention.norm(features)
        features = features + self.attention(normalized, self.attention.project_context(normalized))
        return features + self.feedforward(features)


class DecoderLayer(nn.Module):
    """Causal multi-query self-attention, whose cache is small, then attention to the memory."""

    def __init__(self, config: NetworkConfig) -> None:
        """Create the layer."""
        super().__init__()
        self.self_attention = Attention(config, 1)
        self.cross_attention = Attention(config, config.head_count)
        self.feedforward = _create_feedforward(config.width, 3 * config.width)

    def forward(
        self, features: Tensor, memory: KeysAndValues, cache: KeysAndValues | None
    ) -> tuple[Tensor, KeysAndValues]:
        """Transform whole sequences, or one token after those in `cache`. Also return the extended cache."""
        normalized = self.self_attention.norm(features)
        context = self.self_attention.project_context(normalized)
        if cache is not None:
            context = torch.cat([cache, context], 1)
        features = features + self.self_attention(normalized, context, is_causal=cache is None)
        features = features + self.cross_attention(self.cross_attention.norm(features), memory)
        return features + self.feedforward(features), context


class ProgramDecoder(nn.Module):
    """An autoregressive model of a grammar's programs, given a memory (N, M, width) whose first row is a summary."""

    token_features: Tensor
    roles: Tensor
    next_states: Tensor
    completion_lengths: Tensor

    def __init__(self, grammar: Grammar, config: NetworkConfig) -> None:
        """Create the decoder. The grammar's tables are buffers, so they follow it to its device."""
        super().__init__()
        self.grammar = grammar
        self.register_buffer("token_features", compute_token_features(grammar.tokens), persistent=False)
        for name in ("roles", "next_states", "completion_lengths"):
            self.register_buffer(name, torch.tensor(getattr(grammar, name)), persistent=False)
        self.input_projection = nn.Linear(self.token_features.shape[1], config.width, bias=False)
        self.output_projection = nn.Linear(self.token_features.shape[1], config.width, bias=False)
        self.output_residuals = nn.Parameter(torch.zeros(len(grammar.tokens), config.width))
        self.role_embeddings = nn.Parameter(0.3 * torch.randn(int(grammar.roles.max()) + 1, config.width))
        self.position_embeddings = nn.Parameter(0.3 * torch.randn(grammar.max_token_count + 1, config.width))
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.decoder_layer_count))
        self.norm = nn.LayerNorm(config.width)

    def project_memory(self, memory: Tensor) -> list[KeysAndValues]:
        """Return each layer's keys and values of `memory`."""
        return [cast(DecoderLayer, layer).cross_attention.project_context(memory) for layer in self.layers]

    def compute_embeddings(self) -> tuple[Tensor, Tensor]:
        """Return the input and the output embedding (V, width) of each token."""
        outputs = 0.3 * self.output_projection(self.token_features) + self.output_residuals
        return 2 * self.input_projection(self.token_features), outputs

    def forward(
        self,
        inputs: Tensor,
        states: Tensor,
        memories: list[KeysAndValues],
        output_embeddings: Tensor,
        caches: list[KeysAndValues] | None = None,
    ) -> tuple[Tensor, list[KeysAndValues]]:
        """Predict the next token at each position.

        Args:
            inputs: The embedding of the previous token plus the summary, (N, T, width). T is 1 with `caches`.
            states: The grammar's state at each position, (N, T).
            memories: The result of `project_memory`.
            output_embeddings: From `compute_embeddings`.
            caches: Returned by the call for the previous position.

        Returns:
            Log probabilities (N, T, V), which are -inf where the grammar forbids a token, and the new caches.
        """
        start = caches[0].shape[1] if caches else 0
        positions = torch.arange(start, start + inputs.shape[1], device=inputs.device)
        features = inputs + embedding(self.roles[states], self.role_embeddings) + self.position_embeddings[positions]
        new_caches = []
        for index, layer in enumerate(self.layers):
            features, cache = layer(features, memories[index], caches[index] if caches else None)
            new_caches.append(cache)
        is_forbidden = embedding(states, self.completion_lengths) > self.grammar.max_token_count - positions[:, None]
        logits = (self.norm(features) @ output_embeddings.T).float()
        return logits.masked_fill(is_forbidden, -math.inf).log_softmax(-1), new_caches

    def compute_log_likelihoods(self, memory: Tensor, programs: Sequence[TokenProgram]) -> Tensor:
        """Return the log likelihood (N,) of each program given its row of `memory`."""
        all_indices, all_states = map(torch.from_numpy, self.grammar.encode_programs(programs))
        lengths = (all_states != FINAL_STATE_INDEX).sum(1)
        order = lengths.argsort()
        input_embeddings, output_embeddings = self.compute_embeddings()
        group_count = min(len(programs) // LENGTH_GROUP_SIZE, all_indices.numel() // LENGTH_GROUP_TOKEN_COUNT)
        log_likelihoods = []
        for rows in order.chunk(max(group_count, 1)):
            length = int(lengths[rows].max())
            indices, states = (values[rows, :length].to(memory.device) for values in (all_indices, all_states))
            previous_indices = nn.functional.pad(indices[:, :-1], (1, 0), value=STOP_INDEX)
            group_memory = memory.index_select(0, rows.to(memory.device))
            inputs = embedding(previous_indices, input_embeddings) + group_memory[:, :1]
            log_probabilities, _ = self(inputs, states, self.project_memory(group_memory), output_embeddings)
            log_likelihoods.append(log_probabilities.gather(2, indices[..., None]).sum((1, 2)))
        return torch.cat(log_likelihoods)[order.argsort().to(memory.device)]


class RecognitionNetwork(nn.Module):
    """p(program | shape) for one language."""

    def __init__(self, language: Language, config: NetworkConfig = DEFAULT_NETWORK_CONFIG) -> None:
        """Create the network with random weights."""
        super().__init__()
        self.language = language
        self.config = config
        dimension_count = len(language.grid_shape)
        self.convolutions = nn.Sequential(
            PatchConvolution(dimension_count, 1, config.patch_width, kernel_size=4),
            nn.ReLU(),
            PatchConvolution(dimension_count, config.patch_width, config.width, kernel_size=2),
        )
        cell_count = math.prod(side // 8 for side in language.grid_shape)
        self.cell_embeddings = nn.Parameter(0.3 * torch.randn(cell_count, config.width))
        self.encoder_layer = EncoderLayer(config)
        self.norm = nn.LayerNorm(config.width)
        self.summary = nn.Sequential(
            nn.Linear(config.width, config.summary_width),
            nn.Flatten(),
            nn.Linear(cell_count * config.summary_width, config.width),
        )
        self.decoder = ProgramDecoder(language.grammar, config)

    @property
    def device(self) -> torch.device:
        """The device of the parameters."""
        return self.cell_embeddings.device

    def forward(self, shapes: Tensor) -> Tensor:
        """Encode bool `shapes` (N, *grid_shape) as the decoder's memory."""
        cells = self.convolutions(shapes.to(self.device).view(torch.uint8)[..., None]).flatten(1, -2)
        features = self.norm(self.encoder_layer(3 * cells + self.cell_embeddings))
        return torch.cat([self.summary(features)[:, None], features], 1)

    def compute_log_likelihoods(self, shapes: Tensor, programs: Sequence[TokenProgram]) -> Tensor:
        """Return the log likelihood (N,) of each program given its shape."""
        return self.decoder.compute_log_likelihoods(self(shapes), programs)


def compute_token_features(tokens: Sequence[Token]) -> Tensor:
    """Describe tokens (V, F): one-hot for keywords, and cosines for integers, so that near values are similar."""
    rows = [token if isinstance(token, tuple) else (token,) for token in tokens]
    columns = []
    for field_index in range(max(map(len, rows))):
        values = [row[field_index] if field_index < len(row) else None for row in rows]
        keywords = dict.fromkeys(value for value in values if isinstance(value, str))
        columns += [[value == keyword for value in values] for keyword in keywords]
        if integers := sorted({value for value in values if isinstance(value, int)}):
            phases = {value: math.pi * (rank + 0.5) / len(integers) for rank, value in enumerate(integers)}
            for frequency in range(min(FREQUENCY_COUNT, len(integers))):
                amplitude = (1 + frequency) ** -0.5
                columns.append([amplitude * math.cos(frequency * phases[v]) if v in phases else 0 for v in values])
    return torch.tensor(np.array(columns, np.float32).T)


def _create_feedforward(width: int, hidden_width: int) -> nn.Module:
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden_width), nn.ReLU(), nn.Linear(hidden_width, width))
