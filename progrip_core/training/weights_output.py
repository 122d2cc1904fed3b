"""Validating and writing the `--out` file of `progrip train` and `progrip finetune`."""

import itertools
import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from progrip_core.errors import ProgripError
from progrip_core.models import weights

_load_progrip_model = partial(weights.load_model, device="cpu", allow_paper_layout=True)


def validate_output_path(output_path: Path, load_weights: Callable[[Path], Any] = _load_progrip_model) -> None:
    """Raise ProgripError, before any training, if `output_path` is not writable or holds something but weights."""
    if output_path.is_dir():
        raise ProgripError(f"--out must be a file, but {output_path} is a directory")
    if _is_nonempty_file(output_path):
        try:
            load_weights(output_path)
        except ProgripError as error:
            raise ProgripError(f"--out {output_path} does not hold weights, so it will not be replaced") from error
    ancestor = next(directory for directory in output_path.absolute().parents if directory.exists())
    if not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
        raise ProgripError(f"Cannot write --out {output_path}: {ancestor} is not a writable directory")


def save_weights_with_backup(
    model: Any,
    output_path: Path,
    log: Callable[[str], None],
    save_weights: Callable[[Any, Path], None] = weights.save_model,
) -> None:
    """Write `model`, after copying an existing file to the first unused name `<output_path>.1`, `.2` and so on."""
    if _is_nonempty_file(output_path):
        candidates = (output_path.with_name(f"{output_path.name}.{number}") for number in itertools.count(1))
        backup_path = next(path for path in candidates if not path.exists())
        shutil.copy2(output_path, backup_path)
        log(f"The previous weights are now {backup_path}")
    save_weights(model, output_path)
    log(f"Wrote {output_path}")


def _is_nonempty_file(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0
