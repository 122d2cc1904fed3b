"""Membranes: the surfaces that span the cuts, inside the solid, and close the segments on both sides."""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy.spatial import cKDTree

from progrip_core.geometry.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    compute_norms,
    cross,
    dot,
    factorize_keys,
    normalize_vectors,
)
from progrip_core.geometry.clipping import ClippableMesh
from progrip_core.geometry.hole_filling import bridge_loops, triangulate_polygon
from progrip_core.geometry.labels import count_label_occurrences
from progrip_core.geometry.mesh import compute_edge_lengths
from progrip_core.geometry.point_cloud import SurfaceSamples
from progrip_core.geometry.topology import encode_edge_keys
from progrip_core.geometry.transforms import transform_points
from progrip_core.geometry.winding import WindingVolume

# Barycentric coordinates of the points at which a triangle is tested: near each edge's midpoint, then its centroid.
PROBE_WEIGHTS = np.array([[0.48, 0.48, 0.04], [0.04, 0.48, 0.48], [0.48, 0.04, 0.48], [1 / 3, 1 / 3, 1 / 3]])


@dataclass(frozen=True)
class MembraneConfig:
    """Lengths are fractions of the model's longest side, and areas fractions of its square."""

    max_height: float = 0.0015  # A membrane may stand this far above the surface beside its rim, plus the noise.
    min_depth: float = 0.0006  # Away from its rim it must lie this deep, or it would z-fight with the surface.
    rim_width: float = 0.015  # The distance over which the first limit turns into the second.
    sink_depth: float = 0.003  # New vertices are placed this far under the surface.
    max_sink_round_count: int = 4
    max_sink_ratio: float = 0.85  # A round must reduce the exposed area to this fraction.
    safe_depth: float = 0.007  # A probe that the samples put this deep needs no exact query.
    min_tested_area: float = 8e-6  # Nor does a triangle this small.
    negligible_area: float = 6e-5  # An exposed area below this is left as it is.
    max_protruding_area: float = 3e-4  # A membrane that protrudes on more than this cannot close a segment.
    min_exposed_fraction: float = 0.2  # Two discs that are both exposed this much may bound one annulus.
    protrusion_cost: float = 4.0  # For a chord, times its length and its height above the surface.


@dataclass(frozen=True)
class Membrane:
    """A triangulated surface whose first R vertices are vertices of the cut mesh."""

    loops: list[IntArray]  # its rim, as indices into the cut mesh
    rim: IntArray  # (R,) those indices, ascending
    vertices: FloatArray  # (V, 3)
    triangles: IntArray  # (T, 3)
    is_exposed: BoolArray = field(default_factory=lambda: np.zeros((0, 4), bool))  # (T, 4) at each probe
    is_protruding: BoolArray = field(default_factory=lambda: np.zeros(0, bool))  # (T,) at any probe
    area: float = 0.0
    exposed_area: float = 0.0  # that lies on or above the surface
    protruding_area: float = 0.0  # that lies above it


class MembraneBuilder:
    """Spans loops of a mesh's vertices. The two sides of one cut get the same membrane, with opposite windings."""

    def __init__(self, volume: WindingVolume, samples: SurfaceSamples, config: MembraneConfig) -> None:
        """`volume` and `samples` describe the same solid. Call `set_mesh` before closing loops."""
        self.volume = volume
        self.samples = samples
        self.config = config
        self.max_height = (config.max_height + 2 * samples.noise) * samples.size
        self.vertices = volume.mesh.vertices
        self._edge_keys = np.zeros(0, np.int64)
        self._to_samples = np.linalg.inv(samples.to_model)
        self._spanned: dict[bytes, Membrane] = {}
        self._sunk: dict[bytes, Membrane] = {}

    def set_mesh(self, mesh: ClippableMesh, cut_vertices: IntArray) -> None:
        """Name the mesh and every vertex that a loop will have. A later mesh may only append vertices."""
        self.vertices = mesh.vertices
        is_cut = np.bincount(cut_vertices, minlength=len(mesh.vertices)) > 0
        nearby = mesh.triangles[is_cut[mesh.triangles].sum(1) > 1]
        self._edge_keys = np.unique(encode_edge_keys(nearby, np.roll(nearby, -1, 1)))

    def close_loops(self, loops: list[IntArray]) -> list[Membrane]:
        """Return membranes, wound as the loops are: a disc for each, or an annulus where discs would be exposed."""
        config = self.config
        closed = []
        pending = []
        for loop in loops:
            membrane = self._get_membrane([loop], is_final=False)
            is_exposed = membrane.exposed_area > max(
                config.min_exposed_fraction * membrane.area, config.negligible_area
            )
            (pending if is_exposed else closed).append(membrane)
        pending.sort(key=lambda membrane: membrane.area)
        while pending:
            outer = pending.pop()
            tree = cKDTree(self.vertices[outer.rim])
            for inner in sorted(pending, key=lambda membrane: tree.query(self.vertices[membrane.rim])[0].min()):
                joined = self._get_membrane(outer.loops + inner.loops, is_final=False)
                if joined.area < outer.area + inner.area / 2 and joined.exposed_area < outer.exposed_area:
                    outer = joined
                    pending = [membrane for membrane in pending if membrane is not inner]
                else:
                    break
            closed.append(outer)
        return [self._get_membrane(membrane.loops, is_final=True) for membrane in closed]

    def _get_membrane(self, loops: list[IntArray], is_final: bool) -> Membrane:
        """Build the membrane for one canonical direction of the loops, or take it from the cache."""
        canonical = [np.roll(loop, -loop.argmin()) for loop in loops]
        is_reversed = canonical[0][1] > canonical[0][-1]
        if is_reversed:
            canonical = [np.roll(loop[::-1], 1) for loop in canonical]
        key = np.concatenate(canonical).tobytes()
        if key not in self._spanned:
            self._spanned[key] = self._span_loops(canonical)
        membrane = self._spanned[key]
        if is_final:
            if key not in self._sunk:
                self._sunk[key] = self._sink_membrane(membrane)
            membrane = self._sunk[key]
        return replace(membrane, loops=loops, triangles=membrane.triangles[:, :: -1 if is_reversed else 1])

    def _span_loops(self, loops: list[IntArray]) -> Membrane:
        polygon = loops[0]
        for loop in loops[1:]:
            polygon = bridge_loops(self.vertices, polygon, loop)
        side_keys = encode_edge_keys(polygon, np.roll(polygon, -1))

        def compute_chord_costs(starts: IntArray, ends: IntArray) -> FloatArray:
            keys = encode_edge_keys(starts, ends)
            is_edge = self._edge_keys.take(np.searchsorted(self._edge_keys, keys), mode="clip") == keys
            if len(loops) > 1:
                is_edge |= np.isin(keys, side_keys)
            heights = self._estimate_heights((self.vertices[starts] + self.vertices[ends]) / 2)
            lengths = compute_norms(self.vertices[starts] - self.vertices[ends])
            return np.where(
                is_edge, np.inf, self.config.protrusion_cost * lengths * (heights - self.max_height).clip(0)
            )

        rim, triangles = factorize_keys(triangulate_polygon(self.vertices, polygon, compute_chord_costs))
        return self._measure_exposure(Membrane(loops, rim, self.vertices[rim], triangles))

    def _estimate_heights(self, points: FloatArray) -> FloatArray:
        """Return rough signed distances to the surface, in model units, from the samples' lookup grid."""
        samples = self.samples
        points = transform_points(self._to_samples, points).astype(np.float32)
        nearest = samples.find_nearest_by_grid(points, np.zeros_like(points), exact=False)
        return dot(points - samples.points[nearest], samples.normals[nearest]) * samples.size

    def _measure_exposure(self, membrane: Membrane) -> Membrane:
        """Return the membrane with its areas and its exposed probes."""
        config = self.config
        size = self.samples.size
        corners = membrane.vertices[membrane.triangles]
        areas = compute_norms(cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])) / (2 * size**2)
        probes = PROBE_WEIGHTS @ corners
        is_doubtful = (areas > config.min_tested_area)[:, None] & (
            self._estimate_heights(probes) > -config.safe_depth * size
        )
        heights = np.full(is_doubtful.shape, -np.inf)
        if is_doubtful.any():
            heights[is_doubtful] = self.volume.compute_signed_distances(probes[is_doubtful])

        is_exposed = heights > self.max_height
        is_protruding = is_exposed.any(1)
        protruding_area = float(areas @ is_exposed.mean(1))
        is_shallow = ~is_exposed & (heights > -config.min_depth * size)
        if is_shallow.any():
            rim_points = self.vertices[np.concatenate(membrane.loops)]
            next_points = self.vertices[np.concatenate([np.roll(loop, -1) for loop in membrane.loops])]
            rim_tree = cKDTree(
                np.linspace(rim_points, next_points, 3, endpoint=False).reshape(-1, 3), balanced_tree=False
            )
            width = config.rim_width * size
            distances = rim_tree.query(probes[is_shallow], distance_upper_bound=width)[0]
            limits = np.interp(distances, [width / 3, width], [self.max_height, -config.min_depth * size])
            is_exposed[is_shallow] = heights[is_shallow] > limits
        return replace(
            membrane,
            is_exposed=is_exposed,
            is_protruding=is_protruding,
            area=float(areas.sum()),
            exposed_area=float(areas @ is_exposed.mean(1)),
            protruding_area=protruding_area,
        )

    def _sink_membrane(self, membrane: Membrane) -> Membrane:
        """Subdivide the exposed triangles, with the new vertices under the surface, for as long as that helps."""
        config = self.config
        for _ in range(config.max_sink_round_count):
            if membrane.exposed_area < config.negligible_area:
                break
            triangles = membrane.triangles
            keys = encode_edge_keys(triangles, np.roll(triangles, -1, 1))
            is_inner = count_label_occurrences(keys.ravel()).reshape(-1, 3) > 1
            lengths = compute_edge_lengths(membrane.vertices, triangles) * is_inner
            is_longest = lengths == lengths.max(1, keepdims=True)
            is_split = is_inner & (membrane.is_exposed[:, :3] | (is_longest & membrane.is_exposed[:, 3:]))
            if not is_split.any():
                break
            keys, first = np.unique(keys[is_split], return_index=True)
            endpoints = np.stack([triangles[is_split], np.roll(triangles, -1, 1)[is_split]])[:, first]
            points = self._sink_points(membrane.vertices[endpoints].mean(0))
            split = ClippableMesh(membrane.vertices, triangles, np.zeros(len(triangles), np.int64)).split_edges(
                keys, points
            )
            sunk = self._measure_exposure(replace(membrane, vertices=split.vertices, triangles=split.triangles))
            before, after = (each.exposed_area + each.protruding_area for each in (membrane, sunk))
            if after > config.max_sink_ratio * before:
                break
            membrane = sunk
        return membrane

    def _sink_points(self, points: FloatArray) -> FloatArray:
        """Move the (Q, 3) points that are not deep inside the solid to just under their closest surface point."""
        depth = self.config.sink_depth * self.samples.size
        _, triangles, closest = self.volume.surface.find_closest_points(points)
        normals = normalize_vectors(self.volume.mesh.triangle_area_vectors[triangles])
        is_deep = self.volume.compute_signed_distances(points) < -depth
        return np.where(is_deep[:, None], points, closest - depth * normals)
