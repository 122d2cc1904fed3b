import numpy as np
import pytest
import trimesh

from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.winding import WindingVolume
from progrip_core.implicit.deviation import DeviationConfig, measure_instance_errors
from progrip_core.program import make_canonical_part

TOP = [(-0.5, 0.4, -0.3), (0.5, 0.6, 0.3)]
LEGS = [[(x, 0, -0.05), (x + 0.1, 0.5, 0.05)] for x in (-0.4, 0.3)]
MIRRORED = np.stack([np.eye(4), np.diag([-1.0, 1, 1, 1])])


def make_box_mesh(*boxes):
    model = trimesh.util.concatenate([trimesh.creation.box(bounds=bounds) for bounds in boxes])
    return Mesh.from_faces(model.vertices, model.faces)


@pytest.mark.parametrize(
    ("leg_bottom", "leg_top", "expected"),
    [(0, 0.5, 0), (0, 0.41, 0), (0, 0.58, 0), (-0.03, 0.5, 0.03), (0.04, 0.5, 0.04)],
    ids=["exact", "short_joint", "long_joint", "protruding", "truncated"],
)
def test_measure_instance_errors_changed_leg_counts_only_visible_deviation(leg_bottom, leg_top, expected):
    leg = [(-0.4, leg_bottom, -0.05), (-0.3, leg_top, 0.05)]
    parts = [
        make_canonical_part("Part", make_box_mesh(box), MIRRORED[:count], np.zeros(count))
        for box, count in ((TOP, 1), (leg, 2))
    ]
    volume = WindingVolume(make_box_mesh(TOP, *LEGS))
    config = DeviationConfig(source_sample_count=2000)
    top_errors, leg_errors = measure_instance_errors(parts, [part.mesh for part in parts], volume, config)
    np.testing.assert_allclose(top_errors, [0], atol=1e-6)
    np.testing.assert_allclose(leg_errors, [expected] * 2, atol=1e-6)
