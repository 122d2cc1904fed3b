"""The solids that procedural programs are made of, and sampling of the surface of their union."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from progrip_core.data.labeled_cloud import LabeledCloud
from progrip_core.geometry.arrays import FloatArray
from progrip_core.models.point_ops import estimate_signed_distances

SECTION_VERTEX_COUNT = 16
SURFACE_POINT_COUNT = 16_000
AREA_EXPONENT = 0.8  # below 1, so that small solids are sampled more densely
INTERIOR_LEVEL = 0.97  # of the superellipse, so that points on a flush neighbor's face count as outside
CAP_MARGIN = 1e-3  # the same at the two ends of a sweep, in path segments


class SweptPrimitive:
    """A superellipse swept along a path: a board, a lathed leg, a bent tube, a cushion or a wing."""

    def __init__(
        self, path: FloatArray, radii: FloatArray, side: FloatArray, section_exponent: float, device: torch.device
    ) -> None:
        """Triangulate the sweep.

        Args:
            path: (K, 3) knots.
            radii: (K, 2) semi-axes of the cross-section at each knot.
            side: (3,) the approximate direction of the first semi-axis.
            section_exponent: 2 gives an ellipse, and 30 nearly a rectangle.
            device: Where the tensors are stored.
        """
        tangents = np.gradient(path, axis=0)
        tangents /= np.linalg.norm(tangents, axis=1, keepdims=True) + 1e-12
        side = side + 1e-4  # never exactly parallel to a tangent
        normals = side - tangents * (tangents @ side)[:, None]
        normals /= np.linalg.norm(normals, axis=1, keepdims=True)
        frames = np.stack([normals, np.cross(tangents, normals), tangents], 1)

        angles = np.arange(SECTION_VERTEX_COUNT) * 2 * np.pi / SECTION_VERTEX_COUNT
        section = np.stack([np.cos(angles), np.sin(angles)], 1)
        section /= np.linalg.norm(section, section_exponent, axis=1, keepdims=True)
        start_cap, end_cap = (np.tile(knot, (1, SECTION_VERTEX_COUNT, 1)) for knot in (path[0], path[-1]))
        rings = np.concatenate([start_cap, path[:, None] + (section * radii[:, None]) @ frames[:, :2], end_cap])
        shifted = np.roll(rings, -1, 1)
        quad_halves = [(rings[:-1], shifted[:-1], shifted[1:]), (rings[:-1], shifted[1:], rings[1:])]
        triangles = np.concatenate([np.stack(corners, 2) for corners in quad_halves]).reshape(-1, 3, 3)
        area_vectors = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
        bounds = np.stack([rings.min((0, 1)), rings.max((0, 1))])

        self.section_exponent = section_exponent
        self.area = float(np.linalg.norm(area_vectors, axis=1).sum() / 2)
        self.path, self.radii, self.frames, self.triangles, self.area_vectors, self.bounds = (
            torch.tensor(array, dtype=torch.float32, device=device)
            for array in (path, radii, frames, triangles, area_vectors, bounds)
        )

    def sample_surface(self, count: int) -> tuple[Tensor, Tensor]:
        """Draw (count, 3) area-weighted points and their unit normals."""
        faces = torch.multinomial(self.area_vectors.norm(dim=1), count, replacement=True)
        weights = -torch.rand(count, 3, 1, device=self.path.device).clamp_min(1e-9).log()
        points = (self.triangles[faces] * weights).sum(1) / weights.sum(1)
        return points, normalize(self.area_vectors[faces], dim=1, eps=1e-20)

    def contains_points(self, points: Tensor) -> Tensor:
        """Return (N,) whether each of (N, 3) points lies strictly inside."""
        steps = self.path.diff(dim=0)
        offsets = points[:, None] - self.path[:-1]
        parameters = (offsets * steps).sum(-1) / steps.square().sum(-1)
        offsets = offsets - parameters.clamp(0, 1)[..., None] * steps
        segments = offsets.square().sum(-1).argmin(1)
        rows = torch.arange(len(points), device=points.device)
        fractions = parameters[rows, segments]
        radii = self.radii[segments].lerp(self.radii[segments + 1], fractions.clamp(0, 1)[:, None])
        section = (self.frames[segments, :2] * offsets[rows, segments, None]).sum(-1) / radii
        is_in_section = section.abs().pow(self.section_exponent).sum(1) < INTERIOR_LEVEL
        return is_in_section & (segments + fractions > CAP_MARGIN) & (segments + fractions < len(steps) - CAP_MARGIN)


class PointCloudPrimitive:
    """A component of an artist's model, as oriented points."""

    def __init__(self, points: Tensor, normals: Tensor, center: FloatArray, radius: float) -> None:
        """Move (N, 3) points to `center`, and scale their longest side to twice `radius`."""
        lower, upper = points.aminmax(dim=0)
        self.points = (points - (lower + upper) / 2) * (2 * radius / (upper - lower).max()) + points.new_tensor(center)
        self.normals = normals
        self.bounds = torch.stack(self.points.aminmax(dim=0))
        extents = self.bounds[1] - self.bounds[0]
        self.area = 1.2 * float(extents @ extents.roll(1))  # about that of the inscribed ellipsoid

    def sample_surface(self, count: int) -> tuple[Tensor, Tensor]:
        """Draw at most `count` of the points, with their normals."""
        indices = torch.randperm(len(self.points), device=self.points.device)[:count]
        return self.points[indices], self.normals[indices]

    def contains_points(self, points: Tensor) -> Tensor:
        """Return (N,) whether each of (N, 3) points lies inside."""
        return estimate_signed_distances(points, self.points, self.normals)[0] < 0


ProceduralProgram = list[tuple[SweptPrimitive | PointCloudPrimitive, FloatArray]]  # solids with their (M, 4, 4) poses


def sample_union_surface(program: ProceduralProgram) -> LabeledCloud:
    """Return shuffled points on the surface of the union of all instances. Each solid is one part."""
    cloud = _sample_instances(program)
    is_visible = torch.ones_like(cloud.instance_labels, dtype=torch.bool)
    first_instance = 0
    for solid, pose_array in program:
        poses = solid.bounds.new_tensor(pose_array)
        center = solid.bounds.mean(0)
        half_extents = (solid.bounds[1] - solid.bounds[0]) / 2
        inverse_rotations = poses[:, :3, :3].mT
        translations = -inverse_rotations @ poses[:, :3, 3:] - center[:, None]
        local_points = torch.baddbmm(translations, inverse_rotations, cloud.points.T.expand(len(poses), 3, -1))
        instances, indices = ((local_points.abs() - half_extents[:, None]).amax(1) < 0).nonzero(as_tuple=True)
        is_other_instance = cloud.instance_labels[indices] != instances + first_instance
        instances = instances[is_other_instance]
        indices = indices[is_other_instance]
        is_visible[indices[solid.contains_points(local_points[instances, :, indices] + center)]] = False
        first_instance += len(poses)
    visible = is_visible.nonzero()[:, 0]
    return cloud[visible[torch.randperm(len(visible), device=visible.device)]]


def _sample_instances(program: ProceduralProgram) -> LabeledCloud:
    """Return points on the whole surface of every instance, including what others hide."""
    fractions = np.array([solid.area**AREA_EXPONENT for solid, _ in program])
    fractions /= fractions @ [len(poses) for _, poses in program]
    columns = []
    first_instance = 0
    for part, ((solid, pose_array), fraction) in enumerate(zip(program, fractions, strict=True)):
        poses = solid.bounds.new_tensor(pose_array)
        points, normals = solid.sample_surface(int(SURFACE_POINT_COUNT * fraction + 1) * len(poses))
        instances = torch.arange(len(points), device=points.device) % len(poses)
        rotations = poses[instances, :3, :3]
        points = (rotations * points[:, None]).sum(-1) + poses[instances, :3, 3]
        normals = (rotations * normals[:, None]).sum(-1)
        columns.append((points, normals, instances + first_instance, torch.full_like(instances, part)))
        first_instance += len(poses)
    return LabeledCloud(*map(torch.cat, zip(*columns, strict=True)))
