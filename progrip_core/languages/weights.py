"""The weights files of the recognition network: safetensors in float16, with the language and the network's size."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from progrip_core.languages.language import Language
from progrip_core.languages.network import NetworkConfig, RecognitionNetwork
from progrip_core.models.devices import select_device
from progrip_core.models.tensor_file import TensorFileFormat

LANGUAGE_WEIGHTS_FORMAT = TensorFileFormat("progrip-language-weights", "1", "the weights of a shape language")


def get_shipped_weights_path(language: Language) -> Path:
    """Return the path of the weights that come with ProGRIP."""
    return Path(__file__).parents[1] / "weights" / f"{language.name}.safetensors"


def save_network(network: RecognitionNetwork, path: Path) -> None:
    """Write `network` atomically."""
    tensors = {name: tensor.half().cpu() for name, tensor in network.state_dict().items()}
    LANGUAGE_WEIGHTS_FORMAT.write(
        path,
        tensors,
        language=network.language.name,
        config=json.dumps(asdict(network.config)),
        checksum=compute_checksum(tensors, network.language),
    )


def load_network(language: Language, path: Path | None = None, device: str | None = None) -> RecognitionNetwork:
    """Load a new network from `path` (default: the shipped weights) on `device` (default: the best available).

    Raises:
        ProgripError: If the file is missing, damaged, newer than this program, or for another language.
    """
    path = path or get_shipped_weights_path(language)
    selected_device = select_device(device)
    tensors, header = LANGUAGE_WEIGHTS_FORMAT.read(path)
    if header.get("language") != language.name:
        raise LANGUAGE_WEIGHTS_FORMAT.create_error(
            path, f"holds weights for {header.get('language')}, not for {language.name}"
        )
    if header.get("checksum") != compute_checksum(tensors, language):
        raise LANGUAGE_WEIGHTS_FORMAT.create_error(path, "is damaged, or is for another vocabulary: wrong checksum")
    try:
        with torch.random.fork_rng([]):
            network = RecognitionNetwork(language, NetworkConfig(**json.loads(header["config"])))
        network.load_state_dict(tensors)
    except (ArithmeticError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise LANGUAGE_WEIGHTS_FORMAT.create_error(path, f"is damaged: {error}") from error
    return network.to(selected_device)


def compute_checksum(tensors: dict[str, Tensor], language: Language) -> str:
    """Hash `tensors` and the vocabulary, whose order gives their rows a meaning."""
    digest = hashlib.sha256(repr(language.grammar.tokens).encode())
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].flatten().view(torch.uint8).cpu().numpy().tobytes())
    return digest.hexdigest()
