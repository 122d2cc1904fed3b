import numpy as np
import trimesh

from progrip_core.evaluation.cosegmentation import Cosegmenter, InstanceLayout
from tests.fixtures.datasets import create_desk_mesh


def test_cosegmenter_permuted_instances_groups_legs():
    layouts = []
    top_masks = []
    for seed, height in enumerate((0.3, 0.5, 0.7)):
        mesh = create_desk_mesh(height)
        points, faces = trimesh.sample.sample_surface(mesh, 3000, seed=seed)
        instances = np.random.default_rng(seed).permutation(5)[faces // 12]
        layouts.append(InstanceLayout.from_points(points - mesh.bounds.mean(0), mesh.face_normals[faces], instances))
        top_masks.append(faces < 12)
    segmenter = Cosegmenter.fit(layouts[:2], 2)
    assert segmenter.is_symmetric.tolist() == [True, False, True]
    segments = np.concatenate([segmenter.predict_segments(layout) for layout in layouts])
    is_top = np.concatenate(top_masks)
    assert np.array_equal(segments == segments[is_top][0], is_top)
