"""Training checkpoints, each one safetensors file. Accelerate's checkpoints are not used because they hold pickles."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from torch import nn
from torch.optim import Optimizer

from progrip_core.models.legacy import remove_critic_tensors
from progrip_core.models.tensor_file import TensorFileFormat, add_key_prefix, extract_prefixed_tensors

CHECKPOINT_FORMAT = TensorFileFormat("progrip-checkpoint", "1", "a training run", "Remove it to start again")
VALIDATION_PREFIX = "held-out "  # Marks the validation losses in `TrainingState.curves`.


@dataclass
class TrainingState:
    """The progress of a run. The field names are serialized."""

    step: int = 0
    progress: float = 0.0  # From 0 to 1.
    shapes: int = 0  # Number of examples consumed by all processes.
    seconds: float = 0.0
    curves: list[dict[str, float]] = field(default_factory=list)  # The step and the mean losses of each report.


def save_checkpoint(path: Path, model: nn.Module, optimizers: list[Optimizer], state: TrainingState) -> None:
    """Write the weights, the optimizers' states and `state` atomically."""
    tensors = add_key_prefix("model", model.state_dict())
    for optimizer_index, optimizer in enumerate(optimizers):
        for parameter_index, parameter_state in optimizer.state_dict()["state"].items():
            tensors |= add_key_prefix(f"{optimizer_index}/{parameter_index}", parameter_state)
    CHECKPOINT_FORMAT.write(path, tensors, record=json.dumps(asdict(state)))


def load_checkpoint(path: Path, model: nn.Module, optimizers: list[Optimizer]) -> TrainingState:
    """Restore `model` and `optimizers` in place, and return the stored state.

    Raises:
        ProgripError: If the file is damaged or belongs to another model.
    """
    tensors, header = CHECKPOINT_FORMAT.read(path)
    try:
        model.load_state_dict(remove_critic_tensors(extract_prefixed_tensors("model", tensors)))
        for optimizer_index, optimizer in enumerate(optimizers):
            optimizer_tensors = extract_prefixed_tensors(str(optimizer_index), tensors)
            parameter_keys = {name.partition("/")[0] for name in optimizer_tensors}
            states = {int(key): extract_prefixed_tensors(key, optimizer_tensors) for key in parameter_keys}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": states})
        return TrainingState(**json.loads(header["record"]))
    except (RuntimeError, ValueError, KeyError, TypeError) as error:
        raise CHECKPOINT_FORMAT.create_error(path, f"does not match this run: {error}") from error
