"""Sets of faces of one mesh, one for each object of a result, and how a correction moves faces among them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.spatial import cKDTree

from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray
from progrip_core.geometry.labels import label_connected_components
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.proximity import SurfaceQuery
from progrip_core.geometry.topology import encode_edge_keys, sort_edge_keys, weld_vertices
from progrip_core.geometry.transforms import inverse_transform_points


@dataclass(frozen=True)
class FaceSetConfig:
    """Thresholds on areas, except for the weld tolerance."""

    weld_tolerance: float = 1e-5  # Of the mesh's size. Closes the seams of a polygon soup.
    max_strip_fraction: float = 0.15  # Of a set and of a claim. A smaller overlap is a difference of their borders.
    max_leftover_fraction: float = 0.25  # Of a set. If less remains, the claim has replaced it.
    max_speck_fraction: float = 0.02  # Of the claim or the selection beside it.


DEFAULT_CONFIG = FaceSetConfig()

LinkedSets = tuple[IntArray, FloatArray]  # The (M,) indices of sets that share a mesh, and its (M, 4, 4) poses.


def carve_face_sets(
    mesh: Mesh,
    face_sets: list[IntArray],
    is_rigid: BoolArray,
    claims: list[IntArray],
    links: Sequence[LinkedSets] = (),
    config: FaceSetConfig = DEFAULT_CONFIG,
) -> tuple[dict[int, IntArray], IntArray, list[IntArray]]:
    """Remove the faces of `claims` from S `face_sets`, without leaving scraps.

    A speck that only claims enclose joins one. What remains of a set that a claim replaces joins a neighbor.

    Args:
        mesh: The mesh that all face indices refer to.
        face_sets: Ascending faces of each owner. Neighbors may share the faces on their border.
        is_rigid: (S,) the sets that never grow, and that ignore a claim which only overlaps their border.
        claims: The faces that get new owners.
        links: The sets that should stay linked. If the claims nearly agree on them, they all lose the same region.
        config: Thresholds.

    Returns:
        The new faces of each set that changes, by index; (S,) the claim that overlaps each set most; and the specks
        that each claim gains.
    """
    areas = compute_face_areas(mesh)
    claim_labels = _label_faces(len(areas), claims)
    claim_areas = np.array([areas[faces].sum() for faces in claims])
    set_areas = np.array([areas[faces].sum() for faces in face_sets])
    overlaps = np.array([np.bincount(claim_labels[faces] + 1, areas[faces], len(claims) + 1) for faces in face_sets])
    overlaps = overlaps[:, 1:]
    is_strip = overlaps <= config.max_strip_fraction * np.minimum(set_areas[:, None], claim_areas)
    is_carved = np.where(is_rigid, ~is_strip.all(1), overlaps.any(1))
    is_replaced = is_carved & (set_areas - overlaps.sum(1) < config.max_leftover_fraction * set_areas)
    for indices, _ in links:
        if (is_carved & ~is_replaced)[indices].any():
            is_carved[indices] |= overlaps[indices].any(1)

    order = np.argsort(~is_replaced, kind="stable")  # A replaced set loses the faces that it shares with another.
    labels = np.append(order, -1)[_label_faces(len(areas), [face_sets[index] for index in order])]
    labels[claim_labels >= 0] = -1
    pairs = find_adjacent_faces(mesh, config)
    islands = _label_islands(labels, pairs)
    island_areas = np.bincount(islands, areas)
    own, other = np.hstack([pairs, pairs[::-1]])
    is_border = (labels[own] >= 0) & (labels[own] != labels[other])
    own, other = own[is_border], other[is_border]

    is_beside_claim = is_carved[labels[own]] & (claim_labels[other] >= 0)
    cut_faces = own[is_beside_claim]
    is_speck = np.zeros(len(island_areas), bool)
    speck_limits = config.max_speck_fraction * claim_areas[claim_labels[other[is_beside_claim]]]
    is_speck[islands[cut_faces[island_areas[islands[cut_faces]] < speck_limits]]] = True
    is_scrap = np.zeros_like(is_speck)
    is_scrap[islands[cut_faces[is_replaced[labels[cut_faces]]]]] = True
    is_tiny = island_areas < config.max_speck_fraction**2 * areas.sum()
    is_speck &= is_scrap | is_tiny
    stray_faces = own[is_replaced[labels[own]] & is_tiny[islands[own]]]  # Also where only other sets border them.
    is_speck[islands[stray_faces]] = True

    can_receive = (labels[other] >= 0) & ~(is_rigid | is_replaced)[labels[other]]
    borders = csr_array(
        (np.ones(can_receive.sum()), (islands[own[can_receive]], labels[other[can_receive]])),
        shape=(len(island_areas), len(face_sets)),
    )
    is_moved = (is_speck | is_scrap) & (borders.sum(1) > 0)
    receivers = np.where(is_moved, borders.argmax(axis=1).ravel(), -1)[islands]
    is_removed = (claim_labels >= 0) | (is_speck | is_moved)[islands]

    changes = {}
    for index in np.union1d(np.flatnonzero(is_carved), receivers[receivers >= 0]).tolist():
        faces = face_sets[index]
        is_kept = ~is_removed[faces] & (~is_replaced[index] | (labels[faces] == index))
        changes[index] = np.union1d(faces[is_kept], np.flatnonzero(receivers == index))
    for indices, poses in links:
        is_cut = np.array([len(changes.get(index, ())) > 0 for index in indices.tolist()])
        if len(cut := indices[is_cut].tolist()) > 1:
            strip_area = config.max_strip_fraction * np.minimum(set_areas[cut], ~is_strip[cut] @ claim_areas).max()
            originals = [face_sets[index] for index in cut]
            extended = _unite_remainders(mesh, originals, [changes[index] for index in cut], poses[is_cut])
            united = dict(zip(cut, extended, strict=True))
            if all(areas[united[index]].sum() - areas[changes[index]].sum() <= strip_area for index in cut):
                changes |= united
    island_claims = np.full(len(island_areas), -1, np.int64)
    island_claims[islands[stray_faces]] = overlaps.argmax(1)[labels[stray_faces]]
    island_claims[islands[cut_faces]] = claim_labels[other[is_beside_claim]]
    speck_claims = np.where(is_speck & ~is_moved, island_claims, -1)[islands]
    specks = np.flatnonzero(speck_claims >= 0)
    return changes, overlaps.argmax(1), [specks[speck_claims[specks] == index] for index in range(len(claims))]


def _unite_remainders(
    mesh: Mesh, face_sets: list[IntArray], remainders: list[IntArray], poses: FloatArray
) -> list[IntArray]:
    """Add to the remainder of each of M linked sets its faces at the locations that remain of another."""
    trees = [
        cKDTree(inverse_transform_points(pose, mesh.face_centers[faces]))
        for faces, pose in zip(face_sets, poses, strict=True)
    ]
    instances = list(zip(face_sets, remainders, trees, strict=True))
    is_kept = np.any([np.isin(faces[tree.query(trees[0].data)[1]], kept) for faces, kept, tree in instances], axis=0)
    return [np.union1d(kept, faces[is_kept[trees[0].query(tree.data)[1]]]) for faces, kept, tree in instances]


def remove_specks(mesh: Mesh, is_selected: BoolArray, config: FaceSetConfig = DEFAULT_CONFIG) -> BoolArray:
    """Return the (F,) face mask without its tiny islands, and with its tiny holes filled."""
    areas = compute_face_areas(mesh)
    pairs = find_adjacent_faces(mesh, config)
    max_area = config.max_speck_fraction * min(areas[is_selected].sum(), areas[~is_selected].sum())
    for value in (True, False):
        islands = _label_islands(is_selected, pairs)
        is_on_border = np.isin(islands, islands[pairs[:, np.not_equal(*is_selected[pairs])]], kind="table")
        is_speck = is_on_border & (np.bincount(islands, areas)[islands] < max_area)
        is_selected = is_selected ^ (is_speck & (is_selected == value))
    return is_selected


def transfer_face_mask(
    template: Mesh, is_selected: BoolArray, mesh: Mesh, poses: list[FloatArray], max_distance: float
) -> list[IntArray]:
    """Return, for each (4, 4) pose of `template`, the faces of `mesh` that lie on its (F,) selected faces.

    `max_distance`, in the template's units, is how far from the template a face's center may be.
    """
    surface = SurfaceQuery(template)
    vertices = template.select_faces(np.flatnonzero(is_selected)).vertices
    face_sets = []
    for pose in poses:
        centers = inverse_transform_points(pose, mesh.face_centers)
        is_near = (centers >= vertices.min(0) - max_distance) & (centers <= vertices.max(0) + max_distance)
        faces = np.flatnonzero(is_near.all(1))
        if len(faces):
            distances, triangles, _ = surface.find_closest_points(centers[faces])
            faces = faces[(distances <= max_distance) & is_selected[template.triangle_faces[triangles]]]
        face_sets.append(faces)
    return face_sets


def find_nearest_face_sets(mesh: Mesh, queries: list[IntArray], face_sets: list[IntArray]) -> list[int]:
    """Return, for each set of faces in `queries`, the index of the one in `face_sets` that it borders or is nearest."""
    labels = np.repeat(np.arange(len(face_sets)), [len(faces) for faces in face_sets])
    tree = cKDTree(mesh.face_centers[np.concatenate(face_sets)])
    nearest_sets = []
    for faces in queries:
        distances, nearest = tree.query(mesh.face_centers[faces])
        weights = 1 / np.square(distances / mesh.size + 0.005)
        nearest_sets.append(int(np.bincount(labels[nearest], weights).argmax()))
    return nearest_sets


def compute_face_areas(mesh: Mesh) -> FloatArray:
    """Return (F,) areas."""
    return np.bincount(mesh.triangle_faces, mesh.triangle_areas)


def find_adjacent_faces(mesh: Mesh, config: FaceSetConfig = DEFAULT_CONFIG) -> IntArray:
    """Return (2, E) pairs of faces that share an edge once coincident vertices are welded."""
    welded = weld_vertices(mesh, np.zeros_like(mesh.face_sizes), config.weld_tolerance * mesh.size)
    order, is_repeated = sort_edge_keys(encode_edge_keys(welded.corners, welded.corners[welded.next_corners]))
    return mesh.corner_faces[np.stack([order[:-1][is_repeated], order[1:][is_repeated]])]


def _label_faces(face_count: int, face_sets: list[IntArray]) -> IntArray:
    """Return (F,) the last set that contains each face, or -1."""
    labels = np.full(face_count, -1, np.int64)
    for index, faces in enumerate(face_sets):
        labels[faces] = index
    return labels


def _label_islands(labels: np.ndarray, pairs: IntArray) -> IntArray:
    return label_connected_components(len(labels), *pairs[:, np.equal(*labels[pairs])])
