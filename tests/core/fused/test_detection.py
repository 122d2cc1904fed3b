import bpy
import fast_simplification
import numpy as np
import pytest
import trimesh
from skimage.measure import marching_cubes

from progrip_core.fused.detection import is_fused_mesh
from progrip_core.geometry.labels import label_vertex_components, relabel_consecutive
from progrip_core.geometry.mesh import Mesh
from progrip_core.pipeline.inference import infer
from progrip_core.result import Source
from tests.fixtures.exact_meshes import get_instance_counts, infer_and_validate
from tests.fixtures.fused_meshes import LEG_POSITIONS, compute_box_sdf, get_most_instanced_part, make_fused_table


def detect_fused_mesh(shape):
    mesh = Mesh.from_faces(shape.vertices, shape.faces)
    return is_fused_mesh(
        mesh, relabel_consecutive(label_vertex_components(len(mesh.vertices), mesh.triangles)[mesh.triangles[:, 0]])
    )


def make_decimated_table(faces):
    return trimesh.Trimesh(
        *fast_simplification.simplify(make_fused_table().vertices, make_fused_table().triangles, target_count=faces)
    )


def mirror_mesh(shape):
    half = trimesh.Trimesh(
        *trimesh.intersections.slice_faces_plane(shape.vertices, shape.faces, [1, 0, 0], [0] * 3)[:2]
    )
    return trimesh.Trimesh(
        *trimesh.util.append_faces([half.vertices, half.vertices * (-1, 1, 1)], [half.faces, half.faces[:, ::-1]])
    )


def make_grid_aligned_table():
    grid = np.moveaxis(np.mgrid[:56, :56, :56], 0, -1) / 50 - 0.55
    boxes = [
        compute_box_sdf(grid, (0, 0, 0.27), (0.495, 0.33, 0.02)),
        *(compute_box_sdf(grid, (x, y, 0), (0.03, 0.03, 0.26)) for x, y in LEG_POSITIONS),
    ]
    return trimesh.Trimesh(*marching_cubes(np.min(boxes, axis=0), 0, allow_degenerate=False)[:2])


def make_vase():
    return trimesh.creation.revolve(np.stack([2 + np.sin(np.arange(40)), np.arange(40) ** 1.5 / 20], 1), sections=32)


FUSED_MESHES = {
    "fine": lambda: trimesh.Trimesh(make_fused_table().vertices, make_fused_table().triangles),
    "straight grid": make_grid_aligned_table,
    "low-poly": lambda: make_decimated_table(2000),
    "mirrored": lambda: mirror_mesh(make_decimated_table(4000)),
    "subdivided": lambda: mirror_mesh(make_decimated_table(2000)).subdivide(),
    "subdivided twice": lambda: make_decimated_table(2000).subdivide().subdivide(),
    "with an inner shell": lambda: make_decimated_table(4000) + make_decimated_table(3000).apply_scale(0.99),
}
MODELED_MESHES = {
    "revolved": make_vase,
    "revolved and subdivided": lambda: make_vase().subdivide(),
    "board": lambda: trimesh.creation.box((1, 0.3, 0.05)).subdivide().subdivide().subdivide().subdivide(),
    "heap of beads": lambda: sum(trimesh.creation.icosphere(1).apply_translation((3 * k, 0, 0)) for k in range(40)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FUSED_MESHES | MODELED_MESHES)
def test_is_fused_mesh_generated_and_modeled_meshes_are_distinguished(name):
    assert detect_fused_mesh((FUSED_MESHES | MODELED_MESHES)[name]()) == (name in FUSED_MESHES)


@pytest.mark.slow
@pytest.mark.parametrize("is_triangulated", [False, True])
def test_infer_subdivided_suzanne_keeps_its_faces(is_triangulated):
    bpy.ops.wm.read_factory_settings(use_empty=True)
    bpy.ops.mesh.primitive_monkey_add()
    bpy.context.object.modifiers.new("Subdivision", "SUBSURF").levels = 2
    data = bpy.context.object.evaluated_get(bpy.context.evaluated_depsgraph_get()).data
    mesh = Mesh.from_faces([vertex.co for vertex in data.vertices], [face.vertices for face in data.polygons])
    result = infer_and_validate(Mesh.from_faces(mesh.vertices, mesh.triangles) if is_triangulated else mesh)
    assert "Loading the network" not in result.seconds
    assert get_instance_counts(result) == [2, 2, 1]  # The eyes, the ears and the head.


@pytest.mark.slow
def test_infer_mirrored_fused_soup_links_four_legs():
    corners = mirror_mesh(make_decimated_table(4000)).triangles.astype(np.float32).reshape(-1, 3)
    result = infer(Source(Mesh.from_faces(corners, np.arange(len(corners)).reshape(-1, 3))))
    assert len(get_most_instanced_part(result).part.errors) == 4
