import numpy as np

from progrip_core.exact import grouping
from progrip_core.exact.grouping import GroupingConfig
from progrip_core.exact.matcher import ExactConfig, ExactMatcher
from progrip_core.geometry.mesh import Mesh
from progrip_core.result import Source
from progrip_core.settings import Settings
from tests.fixtures.exact_meshes import get_instance_counts, join_meshes, transform_mesh, validate_result

CONFIG = ExactConfig(grouping=GroupingConfig(max_failed_comparisons=20, max_failed_prototypes=3))


def make_hair_cards(card_count):
    roots, bends, widths = np.random.default_rng(0).normal(size=(card_count, 3, 1, 1, 3)).swapaxes(0, 1)
    roots /= np.linalg.norm(roots, axis=-1, keepdims=True)
    steps = np.linspace(0, 1, 6)[:, None, None]
    vertices = roots * (1 + 0.4 * steps) + 0.1 * bends * steps**2 + 0.015 * widths * np.array([[-1], [1]])
    faces = np.arange(card_count)[:, None, None] * 12 + np.arange(5)[:, None] * 2 + [0, 1, 3, 2]
    return Mesh.from_faces(vertices.reshape(-1, 3), faces.reshape(-1, 4))


def match_loose_components(mesh):
    matcher = ExactMatcher(Source(mesh), Settings(), CONFIG)
    matcher.match_loose_components(lambda fraction: None)
    return validate_result(mesh, matcher.build_result())


def test_clustering_distinct_cards_compares_constant_prototype_count(monkeypatch):
    prototypes = []
    match_candidates = grouping.match_candidates

    def record_prototype(prototype, *arguments):
        prototypes.append(prototype)
        return match_candidates(prototype, *arguments)

    monkeypatch.setattr(grouping, "match_candidates", record_prototype)
    assert get_instance_counts(match_loose_components(make_hair_cards(1000))) == [1]
    assert len(prototypes) < 10


def test_clustering_duplicates_among_distinct_cards_are_linked():
    rotated = transform_mesh(make_hair_cards(3), (0.1, 0, 0), (1, 2, 3))
    rounded = Mesh(rotated.vertices.round(5), rotated.corners, rotated.face_sizes)
    scaled = transform_mesh(make_hair_cards(1), scale=0.5)
    result = match_loose_components(join_meshes(make_hair_cards(500), rounded, scaled))
    assert get_instance_counts(result) == [3, 2, 2, 1]
