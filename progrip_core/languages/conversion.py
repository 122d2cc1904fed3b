"""From a mesh or an image to a polished program. These are also the worker's tasks."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from progrip_core.errors import ProgripError
from progrip_core.geometry.mesh import Mesh
from progrip_core.languages.decoding import search_programs
from progrip_core.languages.fitted_program import FittedProgram
from progrip_core.languages.grammar import TokenProgram
from progrip_core.languages.language import Language
from progrip_core.languages.polish import polish_program
from progrip_core.languages.rasterization import read_silhouette, voxelize_mesh
from progrip_core.languages.registry import get_language
from progrip_core.languages.weights import load_network
from progrip_core.settings import Settings


def fit_mesh_program(mesh: Mesh, language_name: str, settings: Settings) -> FittedProgram:
    """Fit a program of a 3D language. Of `settings`, it reads `weights`, `device` and `refine`, which polishes."""
    language = get_language(language_name)
    voxels, to_model = voxelize_mesh(mesh)
    program, fitted = _fit_program(language, voxels, settings)
    return replace(fitted, solids=language.build_solids(program), to_model=to_model)


def fit_image_program(path: str, picture_path: str, language_name: str, settings: Settings) -> FittedProgram:
    """Fit a program of a 2D language to the image at `path`, and draw it at `picture_path`, black on white."""
    language = get_language(language_name)
    program, fitted = _fit_program(language, read_silhouette(Path(path)), settings)
    Image.fromarray(~language.execute_programs([program])[0].numpy()).save(picture_path)
    return fitted


def _fit_program(language: Language, cells: np.ndarray, settings: Settings) -> tuple[TokenProgram, FittedProgram]:
    if cells.shape != language.grid_shape:
        raise ProgripError(f"{language.name} describes grids of {language.grid_shape}, got {cells.shape}")
    network = load_network(language, Path(settings.weights) if settings.weights else None, settings.device)
    shape = torch.from_numpy(cells)
    (program,) = search_programs(network, shape[None].to(network.device))
    if settings.refine:
        program = polish_program(language, shape, program)
    score = language.compute_score(shape, program)
    return program, FittedProgram(language.name, language.format_program(program), language.metric.name, score)
