"""Fine-tuning checkpoints: one safetensors file with the weights, the best programs and the score history."""

import json
from collections.abc import Callable
from dataclasses import astuple
from pathlib import Path
from typing import Any

import torch

from progrip_core import program_file
from progrip_core.models.legacy import remove_critic_tensors
from progrip_core.models.tensor_file import TensorFileFormat, add_key_prefix, extract_prefixed_tensors
from progrip_core.training.plad.loop import PladState, ProgramScore

FINETUNING_CHECKPOINT_FORMAT = TensorFileFormat(
    "progrip-finetuning", "1", "a fine-tuning run", "Remove it, or choose another --out"
)
BEST_WEIGHTS_PREFIX = "champion"  # Part of the file format.


class PladCheckpoint:
    """The checkpoint file of one run."""

    def __init__(
        self,
        path: Path,
        run_id: str,
        serialize_program: Callable[[Any], bytes] = program_file.dumps,
        deserialize_program: Callable[[bytes], Any] = program_file.loads,
    ) -> None:
        """Use `path`, by default for ProGRIP's programs. A file is restored only if it has the same `run_id`."""
        self.path = path
        self.run_id = run_id
        self.serialize_program = serialize_program
        self.deserialize_program = deserialize_program
        self._serialized_programs: dict[int, tuple[Any, torch.Tensor]] = {}  # By shape index.

    def save(self, state: PladState, model: torch.nn.Module) -> None:
        """Write `state` and the current weights atomically."""
        tensors = add_key_prefix("network", model.state_dict())
        tensors |= add_key_prefix(BEST_WEIGHTS_PREFIX, state.best_state_dict)
        for index, (program, _) in state.best_programs.items():
            if index not in self._serialized_programs or self._serialized_programs[index][0] is not program:
                buffer = bytearray(self.serialize_program(program))
                self._serialized_programs[index] = program, torch.frombuffer(buffer, dtype=torch.uint8)
            tensors[f"program/{index}"] = self._serialized_programs[index][1]
        progress = {
            "seconds": [state.seconds, state.search_seconds],
            "best": [[index, *astuple(score)] for index, (_, score) in state.best_programs.items()],
            "searched": list(state.last_search_rounds.items()),
            "history": [[seconds, *astuple(score)] for seconds, score in state.history],
        }
        FINETUNING_CHECKPOINT_FORMAT.write(self.path, tensors, run=self.run_id, progress=json.dumps(progress))

    def restore(self, model: torch.nn.Module) -> PladState:
        """Load the saved weights into `model` and return the saved state, or a new state if there is no file.

        Raises:
            ProgripError: If the file is damaged or has another run id.
        """
        if not self.path.exists():
            return PladState()
        tensors, header = FINETUNING_CHECKPOINT_FORMAT.read(self.path)
        if header.get("run") != self.run_id:
            raise FINETUNING_CHECKPOINT_FORMAT.create_error(
                self.path, "is from a run with other shapes, options or weights"
            )
        try:
            model.load_state_dict(remove_critic_tensors(extract_prefixed_tensors("network", tensors)))
            progress = json.loads(header["progress"])
            programs = {
                int(index): self.deserialize_program(buffer.numpy().tobytes())
                for index, buffer in extract_prefixed_tensors("program", tensors).items()
            }
            total_seconds, search_seconds = progress["seconds"]
            return PladState(
                seconds=total_seconds,
                search_seconds=search_seconds,
                best_programs={index: (programs[index], ProgramScore(*score)) for index, *score in progress["best"]},
                last_search_rounds=dict(progress["searched"]),
                history=[(seconds, ProgramScore(*score)) for seconds, *score in progress["history"]],
                best_state_dict=remove_critic_tensors(extract_prefixed_tensors(BEST_WEIGHTS_PREFIX, tensors)),
            )
        except (LookupError, RuntimeError, TypeError, ValueError) as error:
            raise FINETUNING_CHECKPOINT_FORMAT.create_error(self.path, f"is damaged: {error}") from error
