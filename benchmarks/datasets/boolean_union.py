"""The exact Boolean union of a model's components, with the component of each face."""

from contextlib import suppress

import numpy as np
from manifold3d import Manifold, ManifoldError, Mesh64, OpType
from trimesh import Trimesh

from progrip_core.geometry.arrays import FloatArray, IntArray
from progrip_core.geometry.labels import group_indices, label_connected_components
from progrip_core.geometry.topology import encode_triangle_edge_keys, find_boundary_edges
from train.ground_truth import weld_faces

MIN_VOLUME = 1e-4  # Of the area to the power of 1.5. A thinner component is a sheet, not a solid.


def compute_component_union(mesh: Trimesh, face_components: IntArray) -> tuple[Trimesh, IntArray]:
    """Return the union of the components that are solids once their holes are capped, and its (F,) components."""
    vertices, faces = weld_faces(mesh)
    solids = {}
    for indices in group_indices(face_components):
        with suppress(ManifoldError):
            solid = _make_solid(vertices, faces[indices])
            if solid.volume() > MIN_VOLUME * solid.surface_area() ** 1.5:
                solids[int(face_components[indices[0]])] = solid.as_original()
    union = Manifold.batch_boolean(list(solids.values()), OpType.Add).to_mesh64()
    id_components = {solid.original_id(): component for component, solid in solids.items()}
    run_components = np.array([id_components[original_id] for original_id in union.run_original_id], np.int64)
    union_mesh = Trimesh(np.array(union.vert_properties), np.array(union.tri_verts, np.int64), process=False)
    return union_mesh, np.repeat(run_components, np.diff(np.array(union.run_index, np.int64)) // 3)


def _make_solid(vertices: FloatArray, faces: IntArray) -> Manifold:
    """Cap each boundary loop with a fan, and orient the faces outward. Raise ManifoldError for no solid."""
    faces = faces[(faces != faces[:, [1, 2, 0]]).all(1)]
    used_vertices, faces = np.unique(faces, return_inverse=True)
    vertices = vertices[used_vertices]
    faces = faces.reshape(-1, 3)
    boundary = find_boundary_edges(encode_triangle_edge_keys(faces).ravel())
    starts, ends = faces.ravel()[boundary], faces[:, [1, 2, 0]].ravel()[boundary]
    for loop in group_indices(label_connected_components(len(vertices), starts, ends)[starts]):
        faces = np.vstack([faces, np.column_stack([ends[loop], starts[loop], np.full(len(loop), len(vertices))])])
        vertices = np.vstack([vertices, vertices[starts[loop]].mean(0)])
    if np.linalg.det(vertices[faces]).sum() < 0:
        faces = faces[:, ::-1]
    return Manifold(Mesh64(vertices, np.ascontiguousarray(faces, np.uint64)))
