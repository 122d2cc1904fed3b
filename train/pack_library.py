"""Pack meshes into one .lib file, which loads much faster than they do."""

from pathlib import Path
from typing import Annotated

import typer

from progrip_core.errors import ProgripError
from train.recipe import ModelPaths
from train.segmenter_data.library import LIBRARY_EXTENSION, load_models, write_library


def pack_library(
    paths: ModelPaths, output_path: Annotated[Path, typer.Option("--out", help="A new .lib file.")]
) -> None:
    """Weld, decimate and pack the models that have several components."""
    if output_path.suffix != LIBRARY_EXTENSION or output_path.exists():
        raise ProgripError(f"--out must be a new {LIBRARY_EXTENSION} file, got {output_path}")
    if not (models := load_models(paths)):
        raise ProgripError(f"{', '.join(map(str, paths))} hold no model with several components")
    write_library(models, output_path)


if __name__ == "__main__":
    typer.run(pack_library)
