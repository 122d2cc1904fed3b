import json

import numpy as np
import pytest
import trimesh

from progrip_core.data import discovery
from progrip_core.geometry.transforms import transform_points
from tests.fixtures.datasets import assert_matches_table, prepare_and_log
from tests.fixtures.training_shapes import compute_depth_in_table, create_table_mesh


def sample_table_exterior(count):
    points, faces = trimesh.sample.sample_surface(create_table_mesh(), count, seed=0)
    is_visible = compute_depth_in_table(points) < 1e-6
    return points[is_visible], create_table_mesh().face_normals[faces[is_visible]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extension", "unit", "inside_out"), [("obj", 1, False), ("stl", 1e3, True), ("glb", 1e-3, False)]
)
def test_read_shape_intersecting_components_gives_exterior(directory, extension, unit, inside_out):
    mesh = create_table_mesh().apply_scale(unit)
    trimesh.Trimesh(mesh.vertices, mesh.faces[:, :: -1 if inside_out else 1]).export(directory / f"table.{extension}")
    assert_matches_table(prepare_and_log(directory)[0][0], unit)


@pytest.mark.slow
def test_read_shape_open_mesh_gives_offset_exterior(directory):
    mesh = create_table_mesh()
    faces = mesh.faces[np.abs(mesh.triangles_center[:, 1]) > 1e-9].copy()
    faces[::3] = faces[::3, ::-1]
    assert len(faces) == 52  # the legs have no tops
    trimesh.Trimesh(mesh.vertices, faces).export(directory / "open.ply")
    assert_matches_table(prepare_and_log(directory)[0][0], tolerance=0.005)


@pytest.mark.slow
def test_read_shape_planar_mesh_gets_two_sides(directory):
    (directory / "sheet.obj").write_text("v 0 0 0\nv 1 0 0\nv 1 1 0\nv 0 1 0\nv 90 0 0\nf 1 2 3 4\nf 4 3 2 1\n")
    shape = prepare_and_log(directory)[0][0]
    assert shape.to_file[0, 0] == 1  # the unreferenced vertex does not count
    assert min((shape.normals[:, 2] > 0.9).mean(), (shape.normals[:, 2] < -0.9).mean()) > 0.3
    assert np.abs(shape.queries[shape.inside, 2]).max() == pytest.approx(0.004, abs=0.001)


@pytest.mark.slow
@pytest.mark.parametrize("packed", [True, False])
def test_read_shape_occupancy_networks_keeps_samples_and_split(directory, packed):
    points, normals = sample_table_exterior(6000)
    queries = np.random.default_rng(0).uniform(-0.55, 0.55, (5003, 3)).astype(np.float16)
    inside = compute_depth_in_table(queries) > 0
    for name in "ab":
        (model := directory / "04379243" / name).mkdir(parents=True)
        np.savez(model / "pointcloud.npz", points=points.astype(np.float16), normals=normals, loc=np.ones(3), scale=2)
        np.savez(model / "points.npz", points=queries, occupancies=np.packbits(inside) if packed else inside)
        create_table_mesh().export(model / "model.off")
    (directory / "04379243" / "train.lst").write_text("b\r\n")
    shapes = prepare_and_log(directory, split="train")[0]
    assert shapes.names == ["04379243/b"]
    assert (len(shapes[0].inside), shapes[0].inside.sum()) == (5003, inside.sum())
    assert_matches_table(shapes[0], tolerance=0.001)
    assert len(discovery.discover_entries(directory)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("label_directory", ["points_label", "expert_verified/points_label", None])
def test_read_shape_shapenet_part_keeps_labels_and_split(directory, label_directory):
    points, normals = sample_table_exterior(2800)
    labels = 1 + (points[:, 1] < -0.0401)
    category = directory / "04379243"
    for name in ("points", label_directory or "", "../train_test_split"):
        (category / name).mkdir(parents=True, exist_ok=True)
    (directory / "synsetoffset2category.txt").write_text("Table\t04379243\n")
    (directory / "train_test_split/shuffled_train_file_list.json").write_text(json.dumps(["shape_data/04379243/a"]))
    for name in "ab":
        if label_directory:
            np.savetxt(category / f"points/{name}.pts", points)
            np.savetxt(category / f"{label_directory}/{name}.seg", labels, "%d")
        else:
            unoriented_normals = normals * np.resize([1, -1], len(points))[:, None]
            np.savetxt(category / f"{name}.txt", np.column_stack([points, unoriented_normals, labels]))
    shapes = prepare_and_log(directory, split="train")[0]
    assert shapes.names == ["04379243/a"]
    assert_matches_table(shapes[0], tolerance=0.01, fraction=0.97)
    assert (shapes[0].labels == 1 + (transform_points(shapes[0].to_file, shapes[0].points)[:, 1] < -0.0401)).all()
