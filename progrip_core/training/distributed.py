"""Device selection and collective operations for runs in several processes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs, InitProcessGroupKwargs, KwargsHandler, gather_object
from torch import Tensor

from progrip_core.models.devices import select_device

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")
COLLECTIVE_TIMEOUT = timedelta(days=1)  # The other ranks wait while rank 0 prepares the dataset.


@dataclass(frozen=True)
class ProcessGroup:
    """Collective operations, by default on a single process. All ranks must make the same calls in the same order."""

    rank: int = 0
    size: int = 1
    all_gather: Callable[[list], list] = list  # Concatenates the lists of all ranks.
    all_reduce_mean: Callable[[list[Tensor]], Any] = list  # Averages each tensor over all ranks.

    @classmethod
    def from_accelerator(cls, accelerator: Accelerator) -> "ProcessGroup":
        """Wrap the processes that `accelerator` manages."""
        return cls(
            rank=accelerator.process_index,
            size=accelerator.num_processes,
            all_gather=gather_object,
            all_reduce_mean=lambda tensors: accelerator.reduce(tensors, "mean"),
        )

    def map(self, function: Callable[[ItemT], ResultT], items: Sequence[ItemT]) -> list[ResultT]:
        """Shard `items` across the ranks, and return all results in order on every rank."""
        local_results = [(index, function(items[index])) for index in range(self.rank, len(items), self.size)]
        results = dict(self.all_gather(local_results))
        return [results[index] for index in range(len(items))]

    def broadcast_from_main(self, value: float) -> float:
        """Return the `value` of rank 0."""
        return self.all_gather([value])[0]

    @torch.no_grad()
    def average_parameters(self, network: torch.nn.Module) -> None:
        """Average the trainable parameters in place (local SGD), so that ranks may take unequal numbers of steps."""
        parameters: list[Tensor] = [parameter for parameter in network.parameters() if parameter.requires_grad]
        for parameter, mean in zip(parameters, self.all_reduce_mean(parameters), strict=True):
            parameter.copy_(mean)


def create_accelerator(device: str | None = None, precision: str = "float32") -> Accelerator:
    """Create an accelerator on `device` (default: the best available), with `precision` "float32" or "bf16"."""
    if device:
        selected_device = select_device(device)
        is_cpu = selected_device.type == "cpu"
        if not is_cpu and ":" in device:
            torch.accelerator.set_device_index(selected_device)
    else:
        is_cpu = not torch.accelerator.is_available()
    handlers: list[KwargsHandler] = [
        InitProcessGroupKwargs(timeout=COLLECTIVE_TIMEOUT),
        DistributedDataParallelKwargs(find_unused_parameters=True),  # Each stage trains a subset of the parameters.
    ]
    return Accelerator(cpu=is_cpu, mixed_precision=precision.replace("float32", "no"), kwargs_handlers=handlers)


def log_on_main_process(accelerator: Accelerator, log: Callable[[str], None]) -> Callable[[str], None]:
    """Return `log` on rank 0, and a function that discards its message on the other ranks."""
    return log if accelerator.is_main_process else lambda message: None
