"""Export formats and the calls to their writers."""

import json
from pathlib import Path
from typing import Any, Literal

import bpy

from ..bpy_utils.mesh_arrays import has_loose_geometry
from . import animation
from .file_additions import FileAdditions
from .formats import USD_EXTENSIONS
from .gltf import static_scene
from .gltf.document import GltfDocument, read_document, write_glb
from .gltf.sharing import share_document_geometry
from .postprocess.fbx import complete_fbx
from .postprocess.gltf import complete_gltf
from .three_mf.writer import write_three_mf

ExportFormat = Literal["glb", "gltf", "fbx", "usd", "3mf"]
EXPORT_FORMATS: dict[str, ExportFormat] = {".glb": "glb", ".gltf": "gltf", ".fbx": "fbx", ".3mf": "3mf"}
EXPORT_FORMATS |= {extension: "usd" for extension in USD_EXTENSIONS}


def run_exporter(context: Any, path: Path, export_format: ExportFormat, additions: FileAdditions) -> list[str]:
    """Write the active scene and the `additions` to `path`, and return notes for the user.

    Raises:
        RuntimeError: If the exporter fails or is canceled.
    """
    if export_format == "3mf":
        return write_three_mf(context, path, additions)
    if export_format == "fbx":
        _export_fbx(context, path, additions)
    elif export_format == "usd":
        _export_usd(context, path, additions)
    else:
        _export_gltf(context, path.with_suffix(f".{export_format}"), additions)  # The exporter enforces it.
    return []


def _export_fbx(context: Any, path: Path, additions: FileAdditions) -> None:
    objects = list(context.scene.objects)
    # With a take for each action, objects that move together would play one at a time.
    needs_takes = animation.has_inactive_actions(objects) or not animation.is_animated(objects)
    _call_operator(
        bpy.ops.export_scene.fbx,
        filepath=str(path),
        path_mode="COPY",
        embed_textures=True,
        use_mesh_edges=True,
        use_custom_props=True,
        add_leaf_bones=False,
        bake_anim_use_all_actions=needs_takes,
        bake_anim_use_nla_strips=needs_takes,
    )
    complete_fbx(path, additions, context.scene)


def _export_usd(context: Any, path: Path, additions: FileAdditions) -> None:
    from .postprocess.usd import register_export_hook  # Some builds of Blender have no USD.

    is_animated = animation.is_animated(list(context.scene.objects))
    with register_export_hook(additions, context.scene):
        _call_operator(bpy.ops.wm.usd_export, filepath=str(path), use_instancing=True, export_animation=is_animated)


def _export_gltf(context: Any, path: Path, additions: FileAdditions) -> None:
    is_binary = path.suffix == ".glb"
    if is_binary and static_scene.is_static_scene(context):
        path.parent.mkdir(parents=True, exist_ok=True)  # as the exporter does
        document = static_scene.create_document(context, lambda: _run_gltf_exporter(context, path))
    else:
        document = _run_gltf_exporter(context, path)
    complete_gltf(document, additions, context.scene)
    if is_binary:
        share_document_geometry(document)
        write_glb(document, path)
    else:
        path.write_text(json.dumps(document.root, indent=1), "utf-8")


def _run_gltf_exporter(context: Any, path: Path) -> GltfDocument:
    objects = list(context.scene.objects)
    # The exporter looks for loose edges and vertices in a Python loop.
    may_have_loose_geometry = any(
        obj.type not in ("MESH", "EMPTY", "CAMERA", "LIGHT", "ARMATURE") or obj.modifiers or obj.instance_collection
        for obj in objects
    ) or any(map(has_loose_geometry, {obj.data for obj in objects if obj.type == "MESH"}))
    _call_operator(
        bpy.ops.export_scene.gltf,
        filepath=str(path),
        export_format="GLB" if path.suffix == ".glb" else "GLTF_SEPARATE",
        export_apply=True,
        use_active_scene=True,
        use_mesh_edges=may_have_loose_geometry,
        use_mesh_vertices=may_have_loose_geometry,
        export_cameras=True,
        export_lights=True,
        export_extras=True,
        export_animation_mode="ACTIVE_ACTIONS" if animation.has_simultaneous_actions(objects) else "ACTIONS",
        export_attributes=True,
        export_copyright=str(context.scene.get("copyright", "")),
    )
    return read_document(path)


def _call_operator(operator: Any, **properties: Any) -> None:
    status = operator(**properties)
    if "FINISHED" not in status:
        raise RuntimeError(f"Blender's exporter returned {', '.join(status)}")
