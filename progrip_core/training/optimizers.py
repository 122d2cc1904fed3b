"""The optimizers, and the optimizer step that training and fine-tuning share."""

from collections import defaultdict
from collections.abc import Generator, Iterable
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from progrip_core.errors import ProgripError

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # Of x, x^3 and x^5 (Jordan et al. 2024).
NEWTON_SCHULZ_ITERATION_COUNT = 5
NORM_EPSILON = 1e-12
ADAM_UPDATE_RMS = 0.2  # Muon's updates are scaled to it, so that both optimizers share one learning rate.


@dataclass(frozen=True)
class OptimizerConfig:
    """Hyperparameters of `ClippedOptimizer`."""

    weight_decay: float = 0.03  # Applied to weight matrices only.
    max_gradient_norm: float = 2.0
    max_nonfinite_steps: int = 20  # Consecutive. One indicates a degenerate shape, this many indicate divergence.
    min_matrix_size: int = 16  # A matrix with fewer rows or columns gains nothing from orthogonalization.


DEFAULT_OPTIMIZER_CONFIG = OptimizerConfig()


def orthogonalize_newton_schulz(matrices: Tensor) -> Tensor:
    """Map the singular values of `matrices` (K, rows, columns) to approximately 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_newton_schulz(matrices.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(NORM_EPSILON)
    for _ in range(NEWTON_SCHULZ_ITERATION_COUNT):
        gram = matrices @ matrices.mT
        polynomial = gram.baddbmm(gram, gram, beta=cubic, alpha=quintic)
        matrices = matrices.baddbmm(polynomial, matrices, beta=linear)
    return matrices


class Muon(torch.optim.Optimizer):
    """Muon (Jordan et al. 2024) in float32. torch's own works in bfloat16, which most CPUs emulate slowly."""

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float, momentum: float = 0.9) -> None:
        """Optimize `parameters`, each of which has at least two dimensions."""
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # pyrefly: ignore[bad-override]
        """Update the parameters that have a gradient, batched by shape to save GPU kernel launches."""
        for group in self.param_groups:
            parameters_by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameters_by_shape[parameter.shape].append(parameter)
            for parameters in parameters_by_shape.values():
                self._update_parameters(parameters, group["lr"], group["weight_decay"], group["momentum"])

    def _update_parameters(
        self, parameters: list[Any], learning_rate: float, weight_decay: float, momentum: float
    ) -> None:
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter]["velocity"] = torch.zeros_like(parameter)
        velocities = [self.state[parameter]["velocity"] for parameter in parameters]
        gradients = [parameter.grad for parameter in parameters]
        torch._foreach_lerp_(velocities, gradients, 1 - momentum)
        nesterov_gradients = torch.stack(gradients).lerp(torch.stack(velocities), momentum)
        updates = orthogonalize_newton_schulz(nesterov_gradients.flatten(2))
        torch._foreach_mul_(parameters, 1 - learning_rate * weight_decay)
        step_size = learning_rate * ADAM_UPDATE_RMS * max(updates.shape[1:]) ** 0.5
        torch._foreach_sub_(parameters, updates.contiguous().view_as(nesterov_gradients).unbind(), alpha=step_size)


def create_optimizers(
    model: nn.Module, weight_decay: float, min_matrix_size: int = OptimizerConfig.min_matrix_size
) -> list[torch.optim.Optimizer]:
    """Return Muon for the weight matrices and AdamW for the other parameters, both with learning rate 0."""
    matrices = []
    others = []
    for parameter in model.parameters():
        is_matrix = parameter.dim() > 1 and min(parameter.flatten(1).shape) >= min_matrix_size
        (matrices if is_matrix else others).append(parameter)
    return [Muon(matrices, 0, weight_decay), torch.optim.AdamW(others, 0, weight_decay=0)]


class ClippedOptimizer:
    """Muon and AdamW on one module, with gradient clipping and a guard against non-finite gradients."""

    def __init__(self, module: nn.Module, config: OptimizerConfig = DEFAULT_OPTIMIZER_CONFIG) -> None:
        """Optimize all parameters of `module`."""
        self.config = config
        self.parameters = list(module.parameters())
        self.optimizers = create_optimizers(module, config.weight_decay, config.min_matrix_size)
        self._nonfinite_step_count = 0

    def step(self, learning_rate: float, step_index: int) -> bool:
        """Apply the accumulated gradients, and clear them.

        Args:
            learning_rate: Learning rate of both optimizers.
            step_index: Named in the error message.

        Returns:
            False if the gradient was not finite, in which case the parameters and the optimizer state are unchanged.

        Raises:
            ProgripError: After `config.max_nonfinite_steps` consecutive non-finite gradients.
        """
        gradient_norm = nn.utils.clip_grad_norm_(self.parameters, self.config.max_gradient_norm)
        is_finite = bool(gradient_norm.isfinite().item())
        self._nonfinite_step_count = 0 if is_finite else self._nonfinite_step_count + 1
        if self._nonfinite_step_count >= self.config.max_nonfinite_steps:
            raise ProgripError(
                f"Training stopped at step {step_index}: "
                f"the gradient was not finite in {self._nonfinite_step_count} consecutive steps"
            )
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate
            if is_finite:
                optimizer.step()
            optimizer.zero_grad()
        return is_finite


@contextmanager
def flush_denormals() -> Generator[None, None, None]:
    """Treat denormal floats as zero in this context, because denormal gradients are slow on a CPU."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
