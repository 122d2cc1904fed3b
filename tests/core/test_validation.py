from dataclasses import replace

import numpy as np
import pytest

from progrip_core.errors import ProgripError
from progrip_core.geometry.mesh import Mesh
from progrip_core.pipeline.inference import infer
from progrip_core.result import Source
from progrip_core.settings import Settings
from tests.fixtures.exact_meshes import displace_vertex, make_box

CUBE = make_box(1, 1, 1)
NO_INDICES = np.zeros(0, int)
EXCESSIVE_FACE_COUNT = 50_000_001


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (Source(displace_vertex(CUBE, 0, np.nan)), "not finite"),
        (Source(displace_vertex(CUBE, 0, np.inf)), "not finite"),
        (Source(displace_vertex(CUBE, 0, 1e200)), "beyond"),
        (Source(Mesh(np.zeros((0, 3)), NO_INDICES, NO_INDICES)), "empty"),
        (Source(Mesh(CUBE.vertices, NO_INDICES, NO_INDICES)), "no faces"),
        (Source(replace(CUBE, vertices=CUBE.vertices * 0)), "no size"),
        (Source(replace(CUBE, vertices=CUBE.vertices[:, :2])), "shape"),
        (Source(replace(CUBE, corners=CUBE.corners + 1)), "does not have"),
        (Source(replace(CUBE, corners=CUBE.corners - 1)), "does not have"),
        (Source(replace(CUBE, face_sizes=np.full(12, 2))), "three corners"),
        (Source(replace(CUBE, tessellation=np.zeros((3, 3), int))), "tessellation"),
        (Source(CUBE, face_objects=np.zeros(5, int)), "face_objects"),
        (Source(CUBE, corner_appearances=np.zeros(24)), "corner_appearances"),
        (
            Source(
                Mesh(
                    CUBE.vertices,
                    np.broadcast_to(0, 3 * EXCESSIVE_FACE_COUNT),
                    np.broadcast_to(3, EXCESSIVE_FACE_COUNT),
                )
            ),
            "50,000,000",
        ),
    ],
)
def test_infer_invalid_source_raises_error(source, message):
    with pytest.raises(ProgripError, match=message):
        infer(source)


@pytest.mark.parametrize(
    "overrides",
    [
        {"tolerance": -1},
        {"tolerance": np.nan},
        {"tolerance": 101},
        {"tolerance": "1"},
        {"smallest_part": np.inf},
        {"granularity": 1.5},
        {"granularity": np.nan},
        {"find": "some"},
        {"geometry": "voxels"},
        {"part_faces": 0},
        {"find": "loose", "refine": False},
    ],
)
def test_infer_invalid_settings_error_names_field(overrides):
    with pytest.raises(ProgripError, match=next(iter(overrides))):
        infer(Source(CUBE), Settings(**overrides))
