"""Combine a trained segmenter with the generator and the occupancy decoder of existing weights."""

from pathlib import Path
from typing import Annotated

import typer
from safetensors import SafetensorError
from safetensors.torch import load_file

from progrip_core.errors import ProgripError
from progrip_core.models import weights
from progrip_core.models.model import ProgripModel
from progrip_core.models.segmenter.config import SEGMENTER_PRESETS
from progrip_core.models.segmenter.network import Segmenter
from progrip_core.training.weights_output import validate_output_path


def load_segmenter(path: Path) -> Segmenter:
    """Load a file of a segmenter's tensors, or the segmenter of a weights file. Their shapes select the preset.

    Raises:
        ProgripError: If the file is unreadable, matches no preset, or has a value that float16 cannot hold.
    """
    try:
        tensors = load_file(path)
    except (OSError, SafetensorError) as error:
        raise ProgripError(f"{path} cannot be read: {error}") from error
    if any(name.startswith("generator.") for name in tensors):
        tensors = {
            name.removeprefix("encoder."): value for name, value in tensors.items() if name.startswith("encoder.")
        }
    shapes = {name: tensor.shape for name, tensor in tensors.items() if tensor.half().isfinite().all()}
    for segmenter in map(Segmenter, SEGMENTER_PRESETS.values()):
        if shapes == {name: tensor.shape for name, tensor in segmenter.state_dict().items()}:
            segmenter.load_state_dict(tensors)
            return segmenter
    raise ProgripError(
        f"{path} does not hold the finite tensors of a segmenter preset ({', '.join(SEGMENTER_PRESETS)})"
    )


def load_segmenter_model(path: Path) -> ProgripModel:
    """Return the cached, frozen model in `path` on the CPU. Raise ProgripError unless its encoder is a segmenter."""
    model = weights.load_model(path, "cpu")
    if not isinstance(model.encoder, Segmenter):
        raise ProgripError(f"--weights {path} has no segmenter: it comes from weights of version 1 or 2")
    return model


def assemble_weights(
    segmenter_path: Annotated[Path, typer.Argument(metavar="SEGMENTER")],
    output_path: Annotated[Path, typer.Option("--out", help="The weights file to write.")],
    weights_path: Annotated[
        Path, typer.Option("--weights", help="Gives the generator and the decoder.", show_default="the shipped ones")
    ] = weights.DEFAULT_WEIGHTS_PATH,
) -> None:
    """Write weights with another segmenter. The generator reads only geometry, so it needs no retraining."""
    validate_output_path(output_path)
    source = load_segmenter_model(weights_path)
    model = ProgripModel()
    model.encoder = load_segmenter(segmenter_path)
    model.generator = source.generator
    model.decoder = source.decoder
    weights.save_model(model, output_path)


if __name__ == "__main__":
    typer.run(assemble_weights)
