import numpy as np
import pytest
import trimesh

from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.proximity import SurfaceQuery
from progrip_core.geometry.transforms import transform_points
from progrip_core.geometry.winding import WindingVolume
from progrip_core.implicit.targets import build_targets_from_meshes
from progrip_core.program import make_canonical_part


@pytest.mark.slow
def test_target_field_thin_walls_add_no_exterior_volume():
    walls = [((0, 0, -0.4), (1, 1, 0.006)), ((0.3, 0, 0), (0.006, 1, 0.8)), ((0, 0.2, 0), (1, 0.006, 0.8))]
    model = trimesh.util.concatenate([trimesh.creation.box(sides).apply_translation(center) for center, sides in walls])
    mesh = Mesh.from_faces(model.vertices, model.faces)
    (target,) = build_targets_from_meshes(
        [make_canonical_part("Walls", mesh, np.eye(4)[None], np.zeros(1), np.eye(3))], WindingVolume(mesh)
    )
    queries = np.random.default_rng(0).uniform(-1, 1, (20_000, 3)) * target.scale
    inside = queries[target.compute_depths(queries)[0] > 0]
    assert len(inside) > 100
    assert SurfaceQuery(mesh).find_closest_points(transform_points(target.poses[0], inside))[0].max() < 0.015
