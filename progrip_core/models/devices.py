"""Device selection and host-to-device copies."""

import numpy as np
import torch
from torch import Tensor

from progrip_core.errors import ProgripError


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a host tensor to `device`.

    The copy is asynchronous on CUDA only: MPS would read the source after it is freed (PyTorch issue 189690).
    """
    return tensor.to(device, non_blocking=device.type == "cuda")


def to_tensor_like(array: np.ndarray, like: Tensor) -> Tensor:
    """Return `like.new_tensor(array)` without synchronizing with the device."""
    return copy_to_device(torch.from_numpy(array).to(like.dtype), like.device)


def select_device(name: str | None = None) -> torch.device:
    """Return the device `name`, or by default the available accelerator, or else the CPU."""
    try:
        device = torch.device(name or torch.accelerator.current_accelerator(check_available=True) or "cpu")
        return torch.zeros(1, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ProgripError(f"The device {name!r} cannot be used: {str(error).splitlines()[0][:120]}") from error
