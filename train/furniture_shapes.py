"""The furniture of the segmenter's library as voxels or silhouettes, split by creator."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from progrip_core.data.readers import Y_UP_TO_Z_UP
from progrip_core.errors import ProgripError
from progrip_core.geometry.mesh import Mesh
from progrip_core.languages.language import Language
from progrip_core.languages.rasterization import render_silhouettes, voxelize_mesh
from train.segmenter_data.library import load_models

FURNITURE_WORDS = frozenset({
    "armchair", "bed", "bench", "bookcase", "bookshelf", "cabinet", "chair", "closet", "commode", "couch", "counter",
    "cupboard", "desk", "drawer", "drawers", "dresser", "nightstand", "ottoman", "seat", "shelf", "shelves",
    "sideboard", "sofa", "stool", "table", "wardrobe",
})  # fmt: skip
# A source is one creator's collection. Every other source is for training.
VALIDATION_SOURCES = ("basemesh",)
TEST_SOURCES = ("ikea", "kaykit")


class FurnitureSplits(NamedTuple):
    """Shapes (N, V, *grid_shape): each model has one voxel grid, or its front and side silhouettes."""

    training: Tensor
    validation: Tensor
    test: Tensor


def load_furniture(language: Language, paths: Iterable[Path]) -> FurnitureSplits:
    """Rasterize the models in `paths` (see `load_models`) whose names say that they are furniture. Their y is up."""
    splits: tuple[list[np.ndarray], ...] = ([], [], [])
    for model in load_models(paths):
        if FURNITURE_WORDS.isdisjoint(word.lower() for word in re.findall("[A-Z]?[a-z]+", model.name)):
            continue
        mesh = Mesh.from_faces(model.vertices @ Y_UP_TO_Z_UP.T, model.faces)
        views = render_silhouettes(mesh) if len(language.grid_shape) == 2 else voxelize_mesh(mesh)[0][None]
        splits[2 if model.source in TEST_SOURCES else int(model.source in VALIDATION_SOURCES)].append(views)
    if not all(splits):
        raise ProgripError(
            f"The furniture must come from the sources {VALIDATION_SOURCES} for validation, {TEST_SOURCES} for testing "
            f"and others for training, got {len(splits[1])}, {len(splits[2])} and {len(splits[0])} models"
        )
    return FurnitureSplits(*(torch.from_numpy(np.stack(split)) for split in splits))
