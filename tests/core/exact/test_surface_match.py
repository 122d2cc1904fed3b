import numpy as np

from tests.fixtures.exact_meshes import (
    get_instance_counts,
    infer_loose_parts,
    join_meshes,
    make_box,
    make_voxel_mesh,
    transform_mesh,
)


def test_surface_match_finer_tessellation_keeps_coarse_prototype():
    result = infer_loose_parts(
        join_meshes(make_box(1, 2, 3, cell_count=3), transform_mesh(make_box(1, 2, 3), (5, 0, 0), (1, 2, 3)))
    )
    assert get_instance_counts(result) == [2]
    assert len(result.built[0].mesh.face_sizes) == 6


def test_surface_match_hole_between_vertices_is_rejected():
    filled = np.ones((3, 3, 1))
    filled[1, 1] = 0
    pierced = make_voxel_mesh(filled, [0, 0.2, 0.25, 1], [0, 0.6, 0.65, 1], [0, 1e-3])
    assert (
        get_instance_counts(infer_loose_parts(join_meshes(transform_mesh(make_box(1, 1, 1e-3), (3, 0, 0)), pierced)))[0]
        == 1
    )


def test_surface_match_fine_appearance_keeps_fine_prototype():
    model = join_meshes(make_box(1, 2, 3), transform_mesh(make_box(1, 2, 3, cell_count=3), (5, 0, 0)))
    (built,) = infer_loose_parts(model, corner_appearances=(model.corner_faces == 20).astype(int)).built
    assert len(built.mesh.face_sizes) == 54
