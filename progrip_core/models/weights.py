"""Weights on disk: one versioned safetensors file."""

import hashlib
from functools import lru_cache
from pathlib import Path

import torch
from safetensors.torch import save

from progrip_core.errors import ProgripError
from progrip_core.models.devices import select_device
from progrip_core.models.legacy import remove_critic_tensors
from progrip_core.models.model import ProgripModel
from progrip_core.models.segmenter.config import SegmenterConfig
from progrip_core.models.segmenter.network import Segmenter
from progrip_core.models.set_generator import MAX_SLOT_COUNT
from progrip_core.models.tensor_file import TensorFileFormat

DEFAULT_WEIGHTS_PATH = Path(__file__).parents[1] / "weights" / "progrip.safetensors"
SMALL_WEIGHTS_PATH = DEFAULT_WEIGHTS_PATH.with_name("small.safetensors")  # The `small` preset, which suits a CPU.
WEIGHTS_FORMAT = TensorFileFormat("progrip-weights", "3", "weights", older_versions=("1", "2"))


def save_model(model: ProgripModel, path: Path) -> None:
    """Write the weights of `model` to `path` in half precision."""
    layout = {"slots": "{}x{}".format(*model.slots)} if model.slots else {}
    if isinstance(model.encoder, Segmenter):
        layout["segmenter"] = model.encoder.config.to_json()
    WEIGHTS_FORMAT.write(path, {name: tensor.half() for name, tensor in model.state_dict().items()}, **layout)


def load_model(
    path: str | Path | None = None, device: str | None = None, allow_paper_layout: bool = False
) -> ProgripModel:
    """Return a frozen model in evaluation mode. It is cached until the file changes, so copy it before training.

    Args:
        path: A weights file; by default the shipped one.
        device: A torch device name; by default the best available.
        allow_paper_layout: Whether to accept weights that have fixed slots.

    Raises:
        ProgripError: If the file or the device cannot be used.
    """
    path = Path(path or DEFAULT_WEIGHTS_PATH)
    try:
        model = _read_model(path, path.stat().st_mtime_ns, select_device(device))
    except OSError as error:
        raise WEIGHTS_FORMAT.create_error(path, f"cannot be read: {error.strerror}") from error
    if model.slots and not allow_paper_layout:
        raise ProgripError(f"{path.name} has the paper's layout, which works only with --geometry implicit --no-refine")
    return model


@lru_cache(maxsize=2)
def _read_model(path: Path, _modification_time: int, device: torch.device) -> ProgripModel:
    tensors, header = WEIGHTS_FORMAT.read(path)
    tensors = remove_critic_tensors(tensors)
    slot_counts = range(1, MAX_SLOT_COUNT + 1)
    layouts = {f"{parts}x{poses}": (parts, poses) for parts in slot_counts for poses in slot_counts}
    try:
        segmenter_config = SegmenterConfig.from_json(header["segmenter"]) if "segmenter" in header else None
        model = ProgripModel(layouts.get(header.get("slots", "")), segmenter_config)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ProgripError(f"The weights {path} are damaged: the header's segmenter is invalid: {error}") from error
    expected_shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    if expected_shapes != {name: tensor.shape for name, tensor in tensors.items() if tensor.isfinite().all()}:
        raise ProgripError(f"The weights {path} are damaged: tensors are missing, misshapen or not finite")
    model.load_state_dict(tensors)
    return model.to(device).eval().requires_grad_(False)


def compute_decoder_fingerprint(model: ProgripModel) -> str:
    """Hash the occupancy decoder. A latent is valid only with the decoder that it was fitted to."""
    tensors = {name: tensor.cpu() for name, tensor in model.decoder.state_dict().items()}
    return hashlib.sha256(save(tensors)).hexdigest()[:16]
