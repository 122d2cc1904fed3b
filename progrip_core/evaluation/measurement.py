"""Converting one shape, and measuring its program."""

from dataclasses import dataclass, replace

import numpy as np

from progrip_core import program_file
from progrip_core.data.readers import PreparedShape
from progrip_core.evaluation.cosegmentation import InstanceLayout
from progrip_core.geometry.arrays import FloatArray, IntArray
from progrip_core.geometry.clipping import ClippableMesh
from progrip_core.geometry.exterior import OffsetExterior, WatertightExterior, build_watertight_exterior
from progrip_core.geometry.labels import relabel_consecutive
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.proximity import SurfaceQuery
from progrip_core.geometry.transforms import transform_points
from progrip_core.geometry.winding import WindingVolume
from progrip_core.metrics import compute_iou, compute_point_f_score
from progrip_core.pipeline.inference import infer
from progrip_core.result import Source
from progrip_core.settings import Settings


@dataclass(frozen=True)
class MeasurementConfig:
    """Sample counts of the reconstruction metrics."""

    surface_sample_count: int = 100_000  # On the result, before interior samples are removed.
    min_target_point_count: int = 10_000  # The spacing of fewer points exceeds the F-score's threshold.


DEFAULT_MEASUREMENT_CONFIG = MeasurementConfig()


@dataclass(frozen=True)
class ShapeMeasurement:
    """The scores of one shape, and the labels of its P points."""

    scores: dict[str, float]
    layout: InstanceLayout
    parts: IntArray  # (P,) index of the program's nearest part.
    labels: IntArray | None  # (P,) ground truth.


def measure_shape(
    shape: PreparedShape,
    mesh: Mesh | None,
    settings: Settings,
    measure_reconstruction: bool = True,
    config: MeasurementConfig = DEFAULT_MEASUREMENT_CONFIG,
) -> ShapeMeasurement:
    """Infer a program, and compare it with the shape's samples.

    Args:
        shape: Ground truth.
        mesh: Input of the conversion, in the file's coordinates. If None, the shape's points are converted.
        settings: Settings of the conversion.
        measure_reconstruction: Whether to compute IoU and F-score, which need implicit geometry and dense points.
        config: Sample counts.
    """
    if mesh is None:
        mesh = Mesh.from_faces(transform_points(shape.to_file, shape.points), np.zeros((0, 3), np.int64))
    result = infer(Source(mesh), settings)
    to_normalized = np.linalg.inv(shape.to_file)
    parts = result.built
    instance_parts = np.repeat(np.arange(len(parts)), [len(meshed.part.errors) for meshed in parts])
    instances = [_pose_mesh(meshed.mesh, to_normalized @ pose) for meshed in parts for pose in meshed.part.matrices]
    combined = ClippableMesh.concatenate(instances).mesh
    triangle_instances = np.repeat(np.arange(len(instances)), [len(instance.triangles) for instance in instances])
    point_instances = triangle_instances[SurfaceQuery(combined).find_closest_points(shape.points.astype(float))[1]]

    scores: dict[str, float] = {}
    is_dense = len(shape.points) >= config.min_target_point_count
    if measure_reconstruction and settings.geometry == "implicit" and is_dense:
        # The result's exterior is defined in the same way as that of the ground truth.
        normalized_mesh = replace(mesh, vertices=transform_points(to_normalized, mesh.vertices))
        is_open = len(mesh.corners) > 0 and not build_watertight_exterior(normalized_mesh)
        exterior = OffsetExterior(combined) if is_open else WatertightExterior(WindingVolume(combined))
        scores["iou"] = compute_iou(exterior.contains(shape.queries.astype(float)), shape.inside)
        samples = exterior.sample_exterior(config.surface_sample_count, np.random.default_rng(0))[0]
        scores["f_score"] = compute_point_f_score(samples, shape.points)
    scores["parts"] = len(parts)
    scores["objects"] = len(instances)
    scores["links"] = len(instances) - len(parts)
    scores["bytes"] = len(program_file.dumps(result.program))
    instance_labels = relabel_consecutive(point_instances).astype(np.int32)
    layout = InstanceLayout.from_points(shape.points, shape.normals, instance_labels)
    return ShapeMeasurement(scores, layout, instance_parts[point_instances].astype(np.int32), shape.labels)


def _pose_mesh(mesh: Mesh, pose: FloatArray) -> ClippableMesh:
    """Transform `mesh`, reversing its winding if `pose` is a reflection."""
    triangles = mesh.triangles if np.linalg.det(pose) > 0 else mesh.triangles[:, ::-1]
    return replace(ClippableMesh.from_mesh(mesh), vertices=transform_points(pose, mesh.vertices), triangles=triangles)
