"""A model of any triangle count that is in no training set and no track: a turnstile with six arms."""

import math
from pathlib import Path

import fast_simplification
import numpy as np
import trimesh
from PIL import Image
from skimage.measure import marching_cubes
from trimesh import Trimesh
from trimesh.transformations import rotation_matrix
from trimesh.visual import TextureVisuals

from progrip_core.geometry.labels import hash_rows, relabel_consecutive
from train.mesh_queries import concatenate_meshes

ARM_COUNT = 6
SCAN_NOISE = 0.05  # standard deviation, as a fraction of the median edge length
CHART_SIZE = 0.3  # in model units
ATLAS_RESOLUTION = 4096


def create_loose_mesh(triangle_count: int, seed: int = 0) -> Trimesh:
    """Create a post and arms as separate components. `seed` selects their profile."""
    resolution = max(4, round((triangle_count / 2 / (ARM_COUNT + 1)) ** 0.5))
    heights = np.linspace(0, 1, resolution)
    radii = 0.05 + 0.02 * np.sin(heights * np.random.default_rng(seed).uniform(5, 15))
    rod = trimesh.creation.revolve(np.vstack([[0, 0], np.column_stack([radii, heights]), [0, 1]]), sections=resolution)
    tilt = rotation_matrix(1.3, [1, 0, 0]) @ trimesh.transformations.translation_matrix([0, 0, 0.1])
    poses = [rotation_matrix(2 * np.pi * index / ARM_COUNT, [0, 0, 1]) @ tilt for index in range(ARM_COUNT)]
    arms = [rod.copy().apply_transform(pose) for pose in poses]
    return concatenate_meshes([rod.copy().apply_scale([3, 3, -1.2]), *arms])


def create_welded_mesh(triangle_count: int) -> Trimesh:
    """Create a post and five arms that are extruded from the faces of a cube, as in box modeling."""
    resolution = round((triangle_count / 60) ** 0.5)  # each extrusion has five grids of resolution**2 quads
    u, v = np.meshgrid(np.linspace(0, 1, resolution + 1) ** 2, np.linspace(-1, 1, resolution + 1))
    width = 1 + 0.3 * np.sin(2 * np.pi * u)
    grid = np.arange(u.size).reshape(u.shape)
    quads = np.stack([grid[:-1, :-1], grid[1:, :-1], grid[1:, 1:], grid[:-1, 1:]], axis=-1).reshape(-1, 4)
    wall = Trimesh(np.stack([width, width * v, 1 + 20 * u], axis=-1).reshape(-1, 3), quads, process=False)
    tip = Trimesh(np.stack([v, v.T, np.full_like(u, 21)], axis=-1).reshape(-1, 3), quads, process=False)
    walls = [wall.copy().apply_transform(rotation_matrix(index * np.pi / 2, [0, 0, 1])) for index in range(4)]
    arm = concatenate_meshes([tip, *walls])
    poses = [rotation_matrix(index * np.pi / 2, axis) for axis in np.eye(3)[:2] for index in (1, 3)] + [np.eye(4)]
    post = arm.copy().apply_translation([0, 0, -1]).apply_scale([1, 1, -2]).apply_translation([0, 0, -1])
    return concatenate_meshes([post, *(arm.copy().apply_transform(pose) for pose in poses)])


def create_fused_mesh(triangle_count: int) -> Trimesh:
    """Create one isosurface on a grid that shares none of the model's symmetries."""
    x, y, z = np.ogrid[-1.2:1.2:200j, -1.2:1.2:200j, -1.2:1.2:200j]
    radius = np.hypot(x, y)
    sector_angle = 2 * np.pi / ARM_COUNT
    angle = (np.arctan2(y, x) + 0.2) % sector_angle - sector_angle / 2
    axial = radius * np.cos(angle)
    lateral = radius * np.sin(angle)
    arm_distances = np.maximum(np.hypot(lateral, z - 0.6) - 0.06 - 0.015 * np.sin(9 * axial), axial - 1.1)
    post_distances = np.maximum(radius - 0.25, abs(z + 0.1) - 0.9)
    field = -np.minimum(arm_distances, post_distances)
    vertices, faces, *_ = marching_cubes(field, 0, gradient_direction="ascent", spacing=(0.012, 0.012, 0.012))
    subdivision_count = max(0, math.ceil(math.log(triangle_count / len(faces), 4)))
    vertices, faces = fast_simplification.simplify(vertices, faces, target_count=triangle_count // 4**subdivision_count)
    return simulate_scan(Trimesh(vertices, faces, process=False), subdivision_count)


def simulate_scan(mesh: Trimesh, subdivision_count: int) -> Trimesh:
    """Subdivide a mesh and add Gaussian noise, so that no two triangles are congruent."""
    vertices = mesh.vertices
    faces = mesh.faces
    for _ in range(subdivision_count):
        vertices, faces = trimesh.remesh.subdivide(vertices, faces)[:2]
    deviation = SCAN_NOISE * np.median(mesh.edges_unique_length) / 2**subdivision_count
    return Trimesh(vertices + np.random.default_rng(0).normal(0, deviation, vertices.shape), faces, process=False)


def create_textured_mesh(triangle_count: int) -> Trimesh:
    """Create the fused mesh with an atlas whose seams differ between instances, as in photogrammetry."""
    mesh = create_fused_mesh(triangle_count)
    axes = abs(mesh.face_normals).argmax(1)
    cells = np.floor(mesh.triangles_center / CHART_SIZE).astype(np.int64)
    signed_axes = 2 * axes + (mesh.face_normals[np.arange(len(axes)), axes] > 0)
    charts = relabel_consecutive(hash_rows(signed_axes, *cells.T))
    column_count = math.isqrt(charts.max()) + 1
    plane_axes = (axes[:, None, None] + [1, 2]) % 3
    chart_uvs = np.take_along_axis(mesh.triangles / CHART_SIZE - cells[:, None], plane_axes, axis=2)
    uvs = (np.column_stack(np.divmod(charts, column_count))[:, None] + 0.1 + 0.8 * chart_uvs) / column_count
    corner_keys = mesh.faces * column_count**2 + charts[:, None]  # splits vertices at the seams
    _, first_corners, faces = np.unique(corner_keys, return_index=True, return_inverse=True)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8))
    image = image.resize((ATLAS_RESOLUTION, ATLAS_RESOLUTION), Image.Resampling.NEAREST)
    visual = TextureVisuals(uvs.reshape(-1, 2)[first_corners], image=image)
    return Trimesh(mesh.vertices[mesh.faces.ravel()[first_corners]], faces.reshape(-1, 3), visual=visual, process=False)


MESH_FACTORIES = {
    "loose": create_loose_mesh,
    "welded": create_welded_mesh,
    "fused": create_fused_mesh,
    "textured": create_textured_mesh,
}


def get_cached_mesh_path(mesh_type: str, triangle_count: int, scale: int = 1) -> Path:
    """Return a file in out/shapes, created on first use: GLB if it has a texture, or else binary PLY."""
    extension = "glb" if mesh_type == "textured" else "ply"
    path = Path("out/shapes", f"{mesh_type}-{triangle_count}-{scale}.{extension}").resolve()
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        MESH_FACTORIES[mesh_type](triangle_count).apply_scale(scale).export(path)
    return path
