"""Before-and-after images, rendered with Workbench in a temporary scene."""

import colorsys
import os
import tempfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import bpy
import numpy as np
from bpy.types import Collection, Object
from mathutils import Vector

from progrip_core.geometry.arrays import FloatArray
from progrip_core.geometry.transforms import transform_points

from ..bpy_utils import point_instancing
from ..bpy_utils.datablocks import copy_properties
from ..storage import schema

ColorMode = Literal["plain", "parts", "materials"]
Color = tuple[float, float, float, float]
Direction = tuple[float, float, float]

GOLDEN_RATIO_CONJUGATE = 0.618
DEFAULT_CAMERA_DIRECTION = (0.75, -1.0, 0.6)
_DATABLOCK_NAME = "ProGRIP preview"


@dataclass(frozen=True)
class PreviewConfig:
    """Colors and camera framing of a preview."""

    neutral_color: Color = (0.62, 0.62, 0.62, 1.0)  # Gray, for the source and for parts with one instance.
    background_value: float = 1.0  # White, as on the preview page.
    first_hue: float = 0.58  # The first part is blue.
    max_saturation: float = 0.8  # Below 1, so that shading stays visible.
    saturation_step: float = 0.15  # Three saturation levels separate parts with similar hues.
    color_value: float = 0.9  # Below 1, so that highlights do not clip.
    exposure: float = 0.5  # In stops. The studio light is dark under the Standard view transform.
    frame_scale: float = 1.04  # Leaves a margin of 2% on each side of the model.
    clip_start: float = 0.5  # In model extents. The camera is one extent from the nearest point.
    clip_end: float = 3.0  # In model extents. The farthest point is at most two extents away.


DEFAULT_CONFIG = PreviewConfig()


@dataclass(frozen=True)
class CameraView:
    """The framing of a render. Images that share a view are aligned."""

    bounding_points: FloatArray  # (N, 3) in world space, all of which must be in the image
    camera_direction: Direction = DEFAULT_CAMERA_DIRECTION  # from the model to the camera

    @classmethod
    def from_objects(
        cls, context: Any, objects: Iterable[Object], camera_direction: Direction = DEFAULT_CAMERA_DIRECTION
    ) -> "CameraView":
        """Frame the bounding boxes of `objects` and of the instances that they generate."""
        targets = set(objects)
        box_corners = [
            transform_points(np.array(instance.matrix_world), np.array(instance.object.bound_box))
            for instance in context.evaluated_depsgraph_get().object_instances
            if instance.object.type == "MESH" and (instance.parent or instance.object).original in targets
        ]
        return cls(np.concatenate(box_corners) if box_corners else np.eye(3), camera_direction)


def get_part_color(part_index: int, config: PreviewConfig = DEFAULT_CONFIG) -> Color:
    """Return an RGBA color. Hues advance by the golden ratio, so that consecutive indices differ most."""
    hue = (config.first_hue + GOLDEN_RATIO_CONJUGATE * part_index) % 1
    saturation = config.max_saturation - config.saturation_step * (part_index % 3)
    return (*colorsys.hsv_to_rgb(hue, saturation, config.color_value), 1.0)


def render_comparison(
    context: Any,
    collection: Collection,
    path: str | os.PathLike[str],
    size: int = 512,
    config: PreviewConfig = DEFAULT_CONFIG,
) -> None:
    """Write a PNG of (2 * size) by `size` pixels: a result's source in gray, and the result colored by part."""
    result_objects = schema.get_result_objects(collection)
    view = CameraView.from_objects(context, result_objects)
    source_image = render_objects(schema.get_source_objects(collection), view, "plain", size, config)
    result_image = render_objects(result_objects, view, "parts", size, config)
    save_side_by_side([source_image, result_image], path, config)


def render_objects(
    objects: Iterable[Object],
    view: CameraView,
    color_mode: ColorMode = "parts",
    size: int = 512,
    config: PreviewConfig = DEFAULT_CONFIG,
) -> FloatArray:
    """Render objects, which need not be in a scene.

    Returns:
        float32 (size, size, 4): sRGB and alpha from 0 to 1, bottom row first.
    """
    targets: list[Any] = list(objects)
    colors: dict[Any, Color] = {}
    if color_mode == "parts":
        colors.update(_assign_part_colors(targets, config))
    elif color_mode == "plain":
        colors.update(dict.fromkeys(targets, config.neutral_color))
    original_colors = {obj: obj.color[:] for obj in colors}
    scene = _create_render_scene(color_mode, size, config)
    _add_camera(scene, view, config)
    try:
        for obj in targets:
            scene.collection.objects.link(obj)
        for obj, color in colors.items():
            obj.color = color
        return _render_pixels(scene, size)
    finally:
        for obj, color in original_colors.items():
            obj.color = color
        bpy.data.batch_remove([scene.camera, scene.camera.data, scene])


def save_side_by_side(
    images: list[FloatArray], path: str | os.PathLike[str], config: PreviewConfig = DEFAULT_CONFIG
) -> None:
    """Composite float32 (height, width, 4) renders over the background, and write them in one row as a PNG."""
    pixels = np.concatenate(images, axis=1)
    alpha = pixels[..., 3:]
    pixels = pixels * alpha + config.background_value * (1 - alpha)
    pixels[..., 3] = 1
    image: Any = bpy.data.images.new(_DATABLOCK_NAME, pixels.shape[1], pixels.shape[0])
    try:
        image.pixels.foreach_set(pixels.ravel())
        image.file_format = "PNG"
        image.save(filepath=str(path))
    finally:
        bpy.data.images.remove(image)


def _get_part_id(obj: Object) -> int | None:
    mesh: Any = (point_instancing.get_instancer_prototype(obj) or obj).data
    if not mesh:
        return None
    record = schema.read_mesh_record(mesh)
    return record[0] if record else -mesh.session_uid  # an imported result has no records, but shares its meshes


def _assign_part_colors(objects: list[Object], config: PreviewConfig) -> dict[Object, Color]:
    part_ids = {obj: _get_part_id(obj) for obj in objects}
    instance_counts = Counter(part_id for part_id in part_ids.values() if part_id is not None)
    repeated_ids = sorted(part_id for part_id, count in instance_counts.items() if count > 1)
    colors: dict[int | None, Color] = {
        part_id: get_part_color(index, config) for index, part_id in enumerate(repeated_ids)
    }
    return {obj: colors.get(part_id, config.neutral_color) for obj, part_id in part_ids.items()}


def _create_render_scene(color_mode: ColorMode, size: int, config: PreviewConfig) -> Any:
    scene: Any = bpy.data.scenes.new(_DATABLOCK_NAME)
    copy_properties(bpy.context.scene, scene, ("frame_current",))
    scene.render.engine = "BLENDER_WORKBENCH"
    scene.render.resolution_x = size
    scene.render.resolution_y = size
    scene.render.film_transparent = True
    scene.render.dither_intensity = 0
    scene.view_settings.view_transform = "Standard"
    scene.view_settings.exposure = config.exposure
    scene.display.render_aa = "5"
    scene.display.shading.color_type = "TEXTURE" if color_mode == "materials" else "OBJECT"
    scene.display.shading.show_object_outline = color_mode == "parts"
    return scene


def _add_camera(scene: Any, view: CameraView, config: PreviewConfig) -> None:
    rotation = Vector(view.camera_direction).to_track_quat("Z", "Y")
    camera_space_points = view.bounding_points @ np.array(rotation.to_matrix())
    lower = camera_space_points.min(0)
    upper = camera_space_points.max(0)
    center = (lower + upper) / 2
    extent = float((upper - lower).max()) or 1.0
    camera: Any = bpy.data.cameras.new(_DATABLOCK_NAME)
    camera.type = "ORTHO"
    camera.ortho_scale = config.frame_scale * float((upper - lower)[:2].max()) or 1.0
    camera.clip_start = config.clip_start * extent
    camera.clip_end = config.clip_end * extent
    scene.camera = bpy.data.objects.new(camera.name, camera)
    scene.camera.rotation_euler = rotation.to_euler()
    scene.camera.location = rotation @ Vector((center[0], center[1], upper[2] + extent))
    scene.collection.objects.link(scene.camera)


def _render_pixels(scene: Any, size: int) -> FloatArray:
    pixels = np.empty((size, size, 4), np.float32)
    with tempfile.TemporaryDirectory() as directory:
        scene.render.filepath = str(Path(directory) / "render.png")
        bpy.ops.render.render(write_still=True, scene=scene.name)
        image: Any = bpy.data.images.load(scene.render.filepath)
        image.pixels.foreach_get(pixels.ravel())
        bpy.data.images.remove(image)
    return pixels
