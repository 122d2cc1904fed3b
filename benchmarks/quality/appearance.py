"""Pixel agreement between a model and its conversion, and the links that preserving appearance costs.

    python -m benchmarks.quality.appearance [MODEL...]     # glTF, GLB or OBJ files, with their materials

Each model is rendered from two sides before conversion, after it, and after a round trip through GLB.
"""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import bpy
import numpy as np

from benchmarks.datasets import artist_models
from progrip_blender.bpy_utils import compat
from progrip_blender.extraction import reader
from progrip_blender.instancing import builder
from progrip_blender.io import preview
from progrip_blender.options import BuildOptions
from progrip_blender.scene import export
from progrip_core.geometry.arrays import BoolArray, FloatArray
from progrip_core.pipeline.inference import infer
from progrip_core.result import Source
from progrip_core.settings import Settings

CAMERA_DIRECTIONS = ((0.75, -1.0, 0.6), (-1.0, 0.7, -0.35))
context: Any = bpy.context


class AppearanceScores(NamedTuple):
    """One model's row of the table."""

    blend_agreement: float  # percent of the model's pixels that agree
    glb_agreement: float
    geometry_links: int  # found in the geometry alone
    blend_links: int
    glb_links: int


def open_model(path: Path) -> None:
    """Replace the current file with an OBJ or glTF model."""
    bpy.ops.wm.read_homefile(use_empty=True, use_factory_startup=True)
    import_file = bpy.ops.wm.obj_import if path.suffix == ".obj" else bpy.ops.import_scene.gltf
    import_file(filepath=str(path))


def add_texture_atlas() -> None:
    """Unwrap the scene's only mesh, and texture it with Blender's color grid."""
    (obj,) = context.scene.objects
    context.view_layer.objects.active = obj
    bpy.ops.object.mode_set(mode="EDIT")
    bpy.ops.mesh.select_all(action="SELECT")
    bpy.ops.uv.smart_project(island_margin=0.004)
    bpy.ops.object.mode_set(mode="OBJECT")
    material: Any = bpy.data.materials.new("Atlas")
    node_tree = compat.enable_shader_nodes(material)
    nodes = node_tree.nodes
    texture = nodes.active = nodes.new("ShaderNodeTexImage")
    texture.image = bpy.data.images.new("Atlas", 1024, 1024)
    texture.image.generated_type = "COLOR_GRID"
    node_tree.links.new(texture.outputs[0], nodes["Principled BSDF"].inputs[0])
    obj.data.materials.append(material)
    obj.data.shade_smooth()


def render_views(views: list[preview.CameraView], size: int) -> FloatArray:
    """Render the scene from V views, as one (V * size, size, 4) image."""
    return np.concatenate([preview.render_objects(context.scene.objects, view, "materials", size) for view in views])


def find_differing_pixels(before: FloatArray, after: FloatArray, levels: int) -> BoolArray:
    """Return the (H, W) pixels of two (H, W, 4) images that differ by more than `levels` of 255 in a channel."""
    return np.abs(before - after).max(2) > (levels + 0.5) / 255


def compute_agreement(before: FloatArray, after: FloatArray, levels: int) -> float:
    """Return the percentage of the model's pixels that agree."""
    is_covered = (before[..., 3] > 0) | (after[..., 3] > 0)
    return 100 * float((~find_differing_pixels(before, after, levels))[is_covered].mean())


def count_scene_links() -> int:
    """Return the number of mesh objects minus the number of distinct meshes."""
    meshes = [obj.data for obj in context.scene.objects if obj.type == "MESH"]
    return len(meshes) - len(set(meshes))


def measure_model(path: Path, arguments: argparse.Namespace, scratch_directory: Path) -> AppearanceScores:
    """Convert one model, and compare its renders and link counts."""
    settings = Settings(find=arguments.find, geometry=arguments.geometry)
    open_model(path)
    if arguments.atlas:
        add_texture_atlas()
    views = [
        preview.CameraView.from_objects(context, context.scene.objects, direction) for direction in CAMERA_DIRECTIONS
    ]
    before = render_views(views, arguments.size)
    # glTF has other materials, so the GLB has its own reference.
    export.export(context, scratch_directory / "before.glb")

    snapshot = reader.read_snapshot(context, context.scene.objects, settings)
    geometry_result = infer(Source(snapshot.source.mesh, snapshot.source.face_objects), settings)
    instance_counts = [
        sum(len(snapshot.get_source_mesh(correspondence.faces).placements) for correspondence in part.origins)
        for part in geometry_result.built
    ]
    builder.build_result(context, snapshot, infer(snapshot.source, settings), BuildOptions(uvs=arguments.uvs))
    after = render_views(views, arguments.size)
    links = count_scene_links()
    export_counts = export.export(context, scratch_directory / "after.glb")
    if arguments.pictures:
        is_different = find_differing_pixels(before, after, arguments.levels)[..., None]
        preview.save_side_by_side(
            [before, after, np.where(is_different, (1, 0, 0, 1), 0).astype(np.float32)],
            arguments.pictures / f"{path.stem}.png",
        )

    glb_renders = []
    for name in ("before.glb", "after.glb"):
        open_model(scratch_directory / name)
        glb_renders.append(render_views(views, arguments.size))
    blend_score = compute_agreement(before, after, arguments.levels)
    glb_score = compute_agreement(glb_renders[0], glb_renders[1], arguments.levels)
    return AppearanceScores(
        blend_score,
        glb_score,
        sum(instance_counts) - len(instance_counts),
        links,
        export_counts.objects - export_counts.meshes,
    )


def main() -> None:
    """Run the benchmark and print its table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="*", help="default: the benchmark's test models that are OBJ files")
    parser.add_argument("--find", choices=["all", "loose"], default="all")
    parser.add_argument("--geometry", choices=["source", "implicit"], default="source")
    parser.add_argument("--atlas", action="store_true", help="first give each untextured mesh a texture atlas")
    parser.add_argument("--uvs", choices=["keep", "share", "separate"], default="keep")
    parser.add_argument("--size", type=int, default=384, help="of each render, in pixels")
    parser.add_argument("--levels", type=int, default=16, help="pixels agree within this many of 255 levels")
    parser.add_argument("--pictures", type=Path, help="a directory for before, after and difference")
    arguments = parser.parse_args()
    if not arguments.models:
        artist_models.download_models()
        arguments.models = [
            artist_models.CACHE_DIRECTORY / model.file
            for model in artist_models.list_models("test")
            if model.file.endswith(".obj")
        ]
    rows = []
    print("| model | pixels, .blend | pixels, GLB | links, geometry alone | links, .blend | links, GLB |")
    for path in arguments.models:
        with tempfile.TemporaryDirectory() as scratch_directory, contextlib.redirect_stdout(io.StringIO()):
            rows.append(measure_model(path, arguments, Path(scratch_directory)))
        row = rows[-1]
        cells = (path.stem, f"{row.blend_agreement:.2f}", f"{row.glb_agreement:.2f}", *map(str, row[2:]))
        print("|", " | ".join(cells), "|", flush=True)
    table = np.array(rows)
    links = table[:, 2:].sum(0)
    blend_link_fraction, glb_link_fraction = links[1:] / max(links[0], 1)
    print(f"| pixels that agree in the .blend: mean {table[:, 0].mean():.2f}%, worst {table[:, 0].min():.2f}%")
    print(f"| pixels that agree in GLB: mean {table[:, 1].mean():.2f}%, worst {table[:, 1].min():.2f}%")
    print(f"| links of the geometry alone: {links[0]:.0f}")
    print(f"| links kept: {blend_link_fraction:.1%} in the .blend, {glb_link_fraction:.1%} in GLB")


if __name__ == "__main__":
    main()
