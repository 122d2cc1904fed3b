"""The variational autoencoder over programs, from which wake-sleep samples."""

from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn

from progrip_core.languages.decoding import decode_programs
from progrip_core.languages.grammar import FINAL_STATE_INDEX, TokenProgram
from progrip_core.languages.network import RecognitionNetwork

LATENT_WIDTH = 16
MEMORY_LENGTH = 4


class ProgramAutoencoder(nn.Module):
    """A Gaussian posterior from pooled tokens, and the recognition network's decoder with the latent as its memory."""

    def __init__(self, network: RecognitionNetwork) -> None:
        """Start from a copy of the decoder of `network`, which already knows the language."""
        super().__init__()
        width = network.config.width
        self.decoder = deepcopy(network.decoder, {id(network.decoder.grammar): network.decoder.grammar})
        self.token_encoder = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU())
        self.posterior = nn.Sequential(nn.LayerNorm(2 * width), nn.Linear(2 * width, 2 * LATENT_WIDTH))
        self.memory = nn.Sequential(nn.Linear(LATENT_WIDTH, MEMORY_LENGTH * width), nn.Unflatten(1, (-1, width)))
        self.to(network.device)

    def compute_negative_elbo(self, programs: Sequence[TokenProgram]) -> Tensor:
        """Return the reconstruction loss plus the KL divergence from the standard normal prior, (N,)."""
        decoder = self.decoder
        device = decoder.roles.device
        indices, states = (torch.tensor(values, device=device) for values in decoder.grammar.encode_programs(programs))
        embeddings = nn.functional.embedding(indices, decoder.compute_embeddings()[0])
        features = self.token_encoder(embeddings + decoder.position_embeddings[: indices.shape[1]])
        is_token = (states != FINAL_STATE_INDEX)[..., None]
        means, log_variances = self.posterior((features * is_token).sum(1) / is_token.sum(1)).chunk(2, 1)
        latents = means + torch.randn_like(means) * (log_variances / 2).exp()
        divergences = (means.square() + log_variances.exp() - 1 - log_variances).sum(1) / 2
        return divergences - decoder.compute_log_likelihoods(self.memory(latents), programs)

    @torch.no_grad()
    def sample_programs(self, count: int) -> list[TokenProgram]:
        """Draw `count` programs from the prior and the decoder."""
        memory = self.memory(torch.randn(count, LATENT_WIDTH, device=self.decoder.roles.device))
        return [program for (program,) in decode_programs(self.decoder, memory, is_sampled=True)]
