"""Import of a model with Blender's importers, whose log is translated into notes and errors."""

import os
import re
import tempfile
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import bpy
import numpy as np

from progrip_core.errors import ProgripError
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.transforms import transform_points
from progrip_core.validation import validate_triangle_count

from ..bpy_utils.compat import has_native_fbx_importer
from ..bpy_utils.mesh_arrays import AttributeLayer, read_attribute_values, read_property_array, write_attribute_layer
from . import animation, georeference, images, obj_groups, ply_attributes, usd_completion, visibility
from .formats import USD_EXTENSIONS
from .gltf.accessors import has_triangles
from .gltf.document import read_document
from .gltf.editor import GltfEditor
from .preflight.common import PreflightResult, validate_finite_coordinates
from .preflight.fbx import write_recentered_copy
from .preflight.validation import validate_input_file
from .recentering import has_distant_objects
from .three_mf.reader import import_three_mf
from .two_sided_faces import validate_keeping_back_faces

if TYPE_CHECKING:
    from .usd.editor import UsdEditor

_LOGGED_ERROR = re.compile(r"ERROR.*: (.+)")
_LOGGED_INVALID_INDEX = re.compile(r"Invalid (PLY )?vertex index")


@contextmanager
def redirect_process_output() -> Generator[IO[bytes]]:
    """Redirect descriptors 1 and 2 to a temporary file, and yield it. They are not restored, so use a child process."""
    with tempfile.TemporaryFile(buffering=0) as log_file:
        os.dup2(log_file.fileno(), 1)
        os.dup2(log_file.fileno(), 2)
        yield log_file


def import_model(path: Path, log_file: IO[bytes], notes: list[str]) -> list[Path]:
    """Replace Blender's current file with a model.

    Args:
        path: Model file in one of the input formats.
        log_file: The file that `redirect_process_output` yields.
        notes: Receives a message for each missing sidecar file, and for dropped faces.

    Returns:
        The paths of the other files that the model refers to.

    Raises:
        ProgripError: If the file is invalid.
    """
    _load_empty_file()
    with tempfile.TemporaryDirectory(dir=bpy.app.tempdir) as scratch_directory:
        preflight = validate_input_file(path, Path(scratch_directory))
        try:
            _run_importer(preflight, Path(scratch_directory))
        except RuntimeError as error:
            cause = _extract_cause(error, _read_log(log_file)).replace(str(preflight.path), path.name)
            raise ProgripError(f"Blender cannot read the file ({cause}). It may be damaged or cut short") from error
        if _LOGGED_INVALID_INDEX.search(_read_log(log_file)):
            raise ProgripError("A face has a vertex index that is out of range. The file is damaged or cut short")
        _complete_import(preflight)
        notes += preflight.notes
        images.relink_missing_images(path.parent, preflight.sidecar_paths, notes)
    dropped_face_count = preflight.declared_face_count - sum(len(mesh.polygons) for mesh in bpy.data.meshes)
    if dropped_face_count > 0:
        notes.append(f"Duplicate or degenerate faces that Blender's importer dropped: {dropped_face_count:,}.")
    return [*preflight.sidecar_paths, *map(Path, bpy.utils.blend_paths(absolute=True))]


def open_gltf_editor(path: Path, notes: list[str]) -> GltfEditor | None:
    """Return an editor for a valid glTF or GLB file with triangles, or None for any other format or a point cloud.

    Raises:
        ProgripError: If the file is invalid.
    """
    if path.suffix.lower() not in (".gltf", ".glb"):
        return None
    with tempfile.TemporaryDirectory(dir=bpy.app.tempdir) as scratch_directory:
        validate_input_file(path, Path(scratch_directory))
    document = read_document(path)
    return GltfEditor(path, document, notes) if any(map(has_triangles, document.iterate_primitives())) else None


def open_usd_editor(path: Path, notes: list[str]) -> "UsdEditor | None":
    """Return an editor of the stage at `path`, or None if the file has another format.

    Raises:
        ProgripError: If the file is invalid.
    """
    if path.suffix.lower() not in USD_EXTENSIONS:
        return None
    _require_usd()
    from .usd.editor import UsdEditor

    return UsdEditor(path, notes)


def read_visible_triangles(path: Path) -> Mesh:
    """Import a model and return its visible surface in world space, with modifiers and instances applied.

    This redirects the output of the process permanently.
    """
    with redirect_process_output() as log_file:
        import_model(path, log_file, [])
    return collect_visible_triangles()


def collect_visible_triangles() -> Mesh:
    """Return the current scene's visible surface in world space, with modifiers and instances applied."""
    vertex_blocks = []
    triangle_blocks = []
    vertex_count = 0
    triangle_count = 0
    depsgraph: Any = bpy.context.evaluated_depsgraph_get()
    for instance in depsgraph.object_instances:
        if instance.object.type != "MESH" or not instance.show_self:
            continue
        mesh = instance.object.data
        matrix = np.array(instance.matrix_world)
        triangle_count += len(mesh.loop_triangles)
        validate_triangle_count(triangle_count)
        triangles = read_property_array(mesh.loop_triangles, "vertices", 3, np.int32).reshape(-1, 3)
        if np.linalg.det(matrix) < 0:
            triangles = triangles[:, ::-1]
        vertices = read_property_array(mesh.vertices, "co", 3, np.float32).reshape(-1, 3)
        triangle_blocks.append(triangles.astype(np.int64) + vertex_count)
        vertex_blocks.append(transform_points(matrix, vertices))
        vertex_count += len(vertices)
    if not vertex_count:
        raise ProgripError("The file has no visible mesh")
    return Mesh.from_faces(np.concatenate(vertex_blocks), np.concatenate(triangle_blocks))


def _load_empty_file() -> None:
    """Load the factory startup file without objects. A saved copy loads twice as fast, since it needs no versioning."""
    path = Path(bpy.app.tempdir, "progrip-empty.blend")
    if path.is_file():
        bpy.ops.wm.read_homefile(filepath=str(path))
    else:
        bpy.ops.wm.read_homefile(use_empty=True, use_factory_startup=True)
        with suppress(RuntimeError):  # The disk is full, and the copy is optional.
            bpy.ops.wm.save_as_mainfile(filepath=str(path), copy=True, compress=False)


def _run_importer(preflight: PreflightResult, scratch_directory: Path) -> None:
    path = preflight.path
    extension = path.suffix.lower()
    operators: Any = bpy.ops
    if extension == ".blend":
        status = operators.wm.open_mainfile(filepath=str(path), use_scripts=False, load_ui=False)
    elif extension in USD_EXTENSIONS:
        status = _import_usd(preflight, scratch_directory)
    elif extension in (".gltf", ".glb"):
        status = operators.import_scene.gltf(filepath=str(path), disable_bone_shape=True)
    elif extension == ".3mf":
        import_three_mf(preflight, scratch_directory)
        return
    elif extension == ".obj":
        status = obj_groups.import_obj(preflight)
    elif extension == ".fbx":
        status = _import_fbx(path)
        # Parsing a file in Python is slow, so the first import tells whether it can be distant.
        if has_distant_objects(bpy.data.objects) and write_recentered_copy(preflight, scratch_directory / "moved.fbx"):
            _load_empty_file()
            status = _import_fbx(preflight.path)
    else:
        status = getattr(operators.wm, f"{extension[1:]}_import")(filepath=str(path))
    if "FINISHED" not in status:
        raise RuntimeError(f"the importer returned {', '.join(status)}")


def _import_fbx(path: Path) -> set[Any]:
    operators: Any = bpy.ops
    if not has_native_fbx_importer():
        return operators.import_scene.fbx(filepath=str(path))
    status = operators.wm.fbx_import(filepath=str(path), validate_meshes=False)
    _validate_meshes()
    return status


def _require_usd() -> None:
    build_options: Any = bpy.app.build_options
    if not build_options.usd:
        raise ProgripError("This Blender was built without USD")


def _import_usd(preflight: PreflightResult, scratch_directory: Path) -> set[Any]:
    _require_usd()
    from .usd_overrides import write_override_layer

    input_path = preflight.path
    write_override_layer(preflight, scratch_directory / ".overrides.usda")
    # Instances imported as objects can be split into parts. Equal meshes are linked again afterward.
    status = bpy.ops.wm.usd_import(filepath=str(preflight.path), support_scene_instancing=False)
    _validate_meshes()
    scene: Any = bpy.context.scene
    if preflight.frame_rate:
        scene.render.fps = max(1, round(preflight.frame_rate))
        scene.render.fps_base = scene.render.fps / preflight.frame_rate
    usd_completion.restore_merged_names(list(bpy.data.objects))
    usd_completion.bake_transform_caches(scene, input_path)
    return status


def _validate_meshes() -> None:
    for mesh in bpy.data.meshes:
        if mesh.vertices:  # before Mesh.validate, which converts NaN to 0
            validate_finite_coordinates(read_attribute_values(mesh.attributes["position"]))
        validate_keeping_back_faces(mesh)


def _complete_import(preflight: PreflightResult) -> None:
    """Add what the importer discards: origin, metadata, visibility, frame range, and PLY face data."""
    scene: Any = bpy.context.scene
    extension = preflight.path.suffix.lower()
    georeference.add_scene_origin(scene, preflight.origin)
    for name, value in preflight.scene_properties.items():
        scene[name] = value
    if extension != ".blend":
        visibility.hide_marked_objects(scene)
    if extension in (".gltf", ".glb", ".fbx") and (frame_range := animation.compute_frame_range(scene.objects)):
        scene.frame_start, scene.frame_end = frame_range
    for mesh in bpy.data.meshes if extension == ".ply" else ():
        if preflight.positions is not None:
            write_attribute_layer(mesh, "position", AttributeLayer("POINT", "FLOAT_VECTOR", preflight.positions))
        if preflight.face_columns and mesh.polygons:
            ply_attributes.add_face_properties(mesh, preflight.face_columns, preflight.notes)
        ply_attributes.add_texture_materials(mesh, preflight.sidecar_paths)
        mesh.update()


def _read_log(log_file: IO[bytes]) -> str:
    log_file.seek(0)
    return log_file.read().decode(errors="replace")


def _extract_cause(error: RuntimeError, log: str) -> str:
    """Return the last logged error, or else the last line of the exception's message."""
    message = str(error).replace("Error: ", "").strip() or "no cause was given"
    message_lines = [line for line in message.splitlines() if not line.startswith("Location:")]
    return (_LOGGED_ERROR.findall(log) or message_lines)[-1].strip()
