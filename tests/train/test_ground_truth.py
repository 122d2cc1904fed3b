import numpy as np
import trimesh
from scipy.spatial.transform import Rotation

from train.ground_truth import find_component_prototypes, label_face_components


def test_find_component_prototypes_mirrored_matches_and_scaled_does_not():
    corners = np.array([[0, 0, 0], [1, 0, 0], [0.2, 2, 0], [0.3, 0.5, 3]])
    faces = [[0, 2, 1], [0, 1, 3], [1, 2, 3], [2, 0, 3]]
    variants = [corners, -Rotation.random(None, 0).apply(corners) + 10, 1.05 * corners + 20]
    mesh = trimesh.util.concatenate([trimesh.Trimesh(vertices, faces) for vertices in variants])
    assert find_component_prototypes(mesh, label_face_components(mesh)).tolist() == [0, 0, 2]
