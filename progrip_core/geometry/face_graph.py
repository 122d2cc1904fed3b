"""The dual graph of a welded mesh, with the cost of cutting along each edge."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from progrip_core.geometry.arrays import (
    CYCLIC_NEXT,
    CYCLIC_PREVIOUS,
    TINY,
    BoolArray,
    FloatArray,
    IntArray,
    apply_blockwise,
    compute_norms,
    cross,
    dot,
    normalize_vectors,
)
from progrip_core.geometry.labels import label_connected_components
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.min_cut import find_source_side
from progrip_core.geometry.topology import decode_edge_keys, encode_edge_keys

CREASE_ANGLE = np.radians(25)  # Definition of a crease: an edge whose concave angle exceeds this.
_TOTAL_CAPACITY = 2**24  # Maximum flow needs integer capacities, and their sums must fit int32.


@dataclass(frozen=True)
class CutCostConfig:
    """The cost of cutting along an edge, relative to its length. Parts tend to meet at concave edges."""

    crease_cost: float = 0.3  # Limit for a sharply concave edge; a flat edge costs 1.
    half_discount_degrees: float = 10  # Concave angle at which half of the discount applies.


DEFAULT_CUT_COST_CONFIG = CutCostConfig()


class FaceGraph:
    """Faces as nodes and interior edges as links. A half-edge has the index of its start corner.

    Attributes:
        areas: Face areas, (F,).
        normals: Unit face normals, (F, 3).
        halfedge_end_vertices: End vertex of each half-edge, (C,).
        halfedge_lengths: Length of each half-edge, (C,).
        halfedge_pairs: The two half-edges of each interior edge, (2, E).
        adjacent_faces: The two faces of each interior edge, (2, E).
        dihedral_angles: Angle in radians between the face normals at each half-edge, or -1 on the boundary, (C,).
        orientation: 1 if the normals mostly point outward, and otherwise -1.
        concave_angles: The dihedral angle of each concave interior edge, and 0 for a convex one, (E,).
        cut_costs: Cost of cutting along each interior edge in length units, (E,).
    """

    def __init__(self, mesh: Mesh, config: CutCostConfig = DEFAULT_CUT_COST_CONFIG) -> None:
        """Build the graph of a welded mesh."""
        self.mesh = mesh
        self.face_count = len(mesh.face_sizes)
        self.halfedge_end_vertices = mesh.corners[mesh.next_corners]
        self.halfedge_lengths = apply_blockwise(
            lambda halfedges: compute_norms(self.get_halfedge_vectors(halfedges)), np.arange(len(mesh.corners))
        )
        area_vectors = mesh.compute_face_area_vectors()
        self.areas = compute_norms(area_vectors)
        self.normals = normalize_vectors(area_vectors)

        keys = encode_edge_keys(mesh.corners, self.halfedge_end_vertices)
        order = np.argsort(keys, kind="stable")
        repeats = np.flatnonzero(np.diff(keys[order]) == 0)
        self.halfedge_pairs = np.stack([order[repeats], order[repeats + 1]])
        self.adjacent_faces = mesh.corner_faces[self.halfedge_pairs]

        angles, convexities = apply_blockwise(self._measure_dihedral_angles, *self.halfedge_pairs).T
        self.dihedral_angles = np.full(len(keys), -1.0)
        self.dihedral_angles[self.halfedge_pairs] = angles
        self.orientation = 1 if np.vdot(mesh.face_centers - mesh.vertices.mean(0), area_vectors) >= 0 else -1
        self.concave_angles = np.where(convexities * self.orientation < 0, angles, 0)

        falloff = 1 + self.concave_angles / np.radians(config.half_discount_degrees)
        relative_costs = config.crease_cost + (1 - config.crease_cost) / falloff
        self.cut_costs = self.halfedge_lengths[self.halfedge_pairs[0]] * relative_costs

    def get_halfedge_vectors(self, corners: IntArray) -> FloatArray:
        """Return the vectors (N, 3) from these corners to the next corners of their faces."""
        vertices = self.mesh.vertices
        return vertices.take(self.halfedge_end_vertices[corners], 0) - vertices.take(self.mesh.corners[corners], 0)

    @cached_property
    def angle_defects(self) -> FloatArray:
        """Discrete Gaussian curvature in radians, (V,): negative at a saddle, and zero on the boundary."""
        mesh = self.mesh
        angles = apply_blockwise(lambda block: _compute_corner_angles(mesh.vertices.take(block, 0)), mesh.triangles)
        defects = 2 * np.pi - np.bincount(mesh.triangles.ravel(), angles.ravel(), len(mesh.vertices))
        is_boundary = self.dihedral_angles < 0
        defects[mesh.corners[is_boundary]] = 0
        defects[self.halfedge_end_vertices[is_boundary]] = 0
        return defects

    @cached_property
    def vertex_graph(self) -> csr_array:
        """Symmetric sparse matrix of edge lengths, (V, V)."""
        keys, halfedges = np.unique(encode_edge_keys(self.mesh.corners, self.halfedge_end_vertices), return_index=True)
        edges = decode_edge_keys(keys).astype(np.int32)
        directed_edges = np.concatenate([edges, edges[::-1]], axis=1)
        lengths = np.tile(self.halfedge_lengths[halfedges], 2)
        return csr_array((lengths, tuple(directed_edges)), (len(self.mesh.vertices),) * 2)

    @cached_property
    def vertex_faces(self) -> csr_array:
        """Sparse boolean vertex-face incidence matrix, (V, F)."""
        mesh = self.mesh
        row_starts = np.concatenate([mesh.face_starts, [len(mesh.corners)]])
        shape = (self.face_count, len(mesh.vertices))
        return csr_array((np.ones(len(mesh.corners), bool), mesh.corners, row_starts), shape).T.tocsr()

    def compute_geodesic_distances(self, vertices: IntArray) -> FloatArray:
        """Return each vertex's distance along edges to the nearest of `vertices`, (V,)."""
        return dijkstra(self.vertex_graph, indices=vertices, min_only=True)

    def make_face_mask(self, faces: IntArray) -> BoolArray:
        """Convert face indices to a mask, (F,)."""
        mask = np.zeros(self.face_count, bool)
        mask[faces] = True
        return mask

    def find_cut_edges(self, face_mask: BoolArray) -> IntArray:
        """Return the indices of the interior edges that separate the faces in a mask (F,) from the others."""
        return np.flatnonzero(face_mask[self.adjacent_faces[0]] != face_mask[self.adjacent_faces[1]])

    def label_regions(self, edge_mask: BoolArray) -> IntArray:
        """Label the connected components (F,) of the faces, linked only across the edges in a mask (E,)."""
        return label_connected_components(self.face_count, *self.adjacent_faces[:, edge_mask])

    def find_min_cut_region(
        self, seed: int, window: BoolArray, area_reward: float, core: BoolArray | None = None
    ) -> BoolArray:
        """Find the connected region around a face that minimizes its cut cost minus `area_reward` times its area.

        Args:
            seed: Face that the region must contain.
            window: Faces that the region may contain, (F,).
            area_reward: Reward per unit area, in inverse length units.
            core: Further faces of the window that the region must contain, (F,). They shorten the flow's paths.

        Returns:
            Face mask, (F,).
        """
        is_source = self.make_face_mask(np.array([seed]))
        if core is not None:
            is_source |= core
        faces = np.flatnonzero(window & ~is_source)
        source = len(faces)
        face_nodes = np.where(is_source, source, source + 1)  # The faces outside the window are the sink.
        face_nodes[faces] = np.arange(len(faces))
        edge_nodes = face_nodes[self.adjacent_faces]
        is_link = edge_nodes[0] != edge_nodes[1]
        first, second = edge_nodes[:, is_link]
        costs = self.cut_costs[is_link]

        rewards = self.areas[faces] * area_reward
        capacity_unit = (rewards.sum() + self.cut_costs[self.find_cut_edges(window)].sum()) / _TOTAL_CAPACITY + TINY
        capacities = np.concatenate([costs, costs, rewards]) / capacity_unit
        is_selected = find_source_side(
            tails=np.concatenate([first, second, np.full(len(faces), source)]),
            heads=np.concatenate([second, first, np.arange(len(faces))]),
            capacities=capacities.clip(1, 2 * _TOTAL_CAPACITY),
            node_count=len(faces),
        )
        face_mask = self.make_face_mask(faces[is_selected]) | is_source
        labels = self.label_regions(face_mask[self.adjacent_faces].all(0))
        return labels == labels[seed]

    def _measure_dihedral_angles(self, halfedges: IntArray, twins: IntArray) -> FloatArray:
        """Return (E, 2): the angle between the two face normals, and a value that is positive for a convex edge."""
        mesh = self.mesh
        normals = self.normals.take(mesh.corner_faces[halfedges], 0)
        twin_normals = self.normals.take(mesh.corner_faces[twins], 0)
        is_twin_flipped = mesh.corners[halfedges] == mesh.corners[twins]
        twin_normals *= np.where(is_twin_flipped, -1, 1)[:, None]
        convexities = dot(cross(normals, twin_normals), self.get_halfedge_vectors(halfedges))
        return np.column_stack([np.arccos(dot(normals, twin_normals).clip(-1, 1)), convexities])


def _compute_corner_angles(corners: FloatArray) -> FloatArray:
    """Return the angles (T, 3) of triangles (T, 3, 3). A triangle with a zero-length edge counts as equilateral."""
    directions = normalize_vectors(corners[:, CYCLIC_NEXT] - corners)
    angles = np.arccos(-dot(directions, directions[:, CYCLIC_PREVIOUS]).clip(-1, 1))
    angles[(compute_norms(directions) == 0).any(1)] = np.pi / 3
    return angles
