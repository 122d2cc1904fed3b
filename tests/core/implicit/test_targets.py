import numpy as np
import pytest
import trimesh

from progrip_core.geometry.mesh import Mesh
from progrip_core.implicit.targets import DEFAULT_TARGET_CONFIG, extract_surface_parts
from progrip_core.program import REMAINDER_NAME, make_canonical_part
from progrip_core.result import MeshedPart


def make_meshed_part(name, model, face_count=None, cap_face_count=0):
    part = make_canonical_part(
        name, Mesh.from_faces(model.vertices, model.faces[:face_count]), np.eye(4)[None], np.zeros(1)
    )
    return MeshedPart(part, part.mesh, [], cap_face_count)


def test_extract_surface_parts_capped_part_equals_uncapped_part():
    box = trimesh.creation.box((1, 0.4, 0.2))
    meshed_parts = [make_meshed_part("Bar", box, cap_face_count=2), make_meshed_part("Bar", box, face_count=10)]
    (capped, uncapped), _ = extract_surface_parts(meshed_parts, DEFAULT_TARGET_CONFIG)
    assert len(capped.mesh.face_sizes) == 10
    np.testing.assert_allclose(capped.mesh.vertices, uncapped.mesh.vertices, atol=1e-9)
    np.testing.assert_allclose(capped.matrices, uncapped.matrices, atol=1e-9)


@pytest.mark.parametrize(("name", "face_counts"), [("Part", [13]), (f"{REMAINDER_NAME} 2", [12, 1])])
def test_extract_surface_parts_tiny_component_is_kept_and_split_only_from_remainder(name, face_counts):
    triangle = trimesh.Trimesh([(1, 0, 0), (1.01, 0, 0), (1, 0.01, 0)], [(0, 1, 2)])
    meshed_part = make_meshed_part(name, trimesh.creation.box() + triangle)
    parts, source_indices = extract_surface_parts([meshed_part], DEFAULT_TARGET_CONFIG)
    assert [len(part.mesh.face_sizes) for part in parts] == face_counts
    assert source_indices.tolist() == [0] * len(face_counts)
