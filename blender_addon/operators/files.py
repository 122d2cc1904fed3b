"""Operators that import and export files."""

from pathlib import Path
from typing import Any

import bpy
from bpy.props import BoolProperty, EnumProperty, StringProperty
from bpy.types import Context, Event
from bpy_extras.io_utils import ExportHelper

from progrip_core import program_file
from progrip_core.errors import ProgripError

from ..bpy_utils import view_layer
from ..editing import program_io
from ..formatting import format_count
from ..io import exporters
from ..progress import ProgressGenerator
from ..scene import export
from ..storage import queries, schema
from ..ui import summary
from ..ui.properties import get_settings_and_options
from .base import NO_UNDO_OPTIONS, ModalOperator
from .preconditions import PartsOperator

FORMAT_ITEMS = [
    ("glb", "glTF (.glb)", "One file, for game engines and the web"),
    ("fbx", "FBX", "For game engines and other 3D programs"),
    ("usd", "USD", "For film pipelines. Copies become instances"),
    ("3mf", "3MF", "For 3D printing. Copies become components"),
]


class ExportOperator(PartsOperator, ExportHelper):
    """An operator that writes a file and does not modify the scene."""

    bl_options = NO_UNDO_OPTIONS


class PROGRIP_OT_export(ExportOperator):
    """Write glTF, FBX, USD or 3MF in which copies look right and share their mesh wherever the format allows"""

    bl_idname = "progrip.export"
    bl_label = "Export"

    # pyrefly: ignore[invalid-annotation]
    filter_glob: StringProperty(
        default=";".join(f"*{extension}" for extension in exporters.EXPORT_FORMATS), options={"HIDDEN"}
    )
    # pyrefly: ignore[invalid-annotation]
    format: EnumProperty(name="Format", description="The file format", items=FORMAT_ITEMS)
    # pyrefly: ignore[invalid-annotation]
    only_result: BoolProperty(name="Only This Result", description="Leave out everything else in the scene")

    @property
    def filename_ext(self: Any) -> str:
        """The extension in `filepath` if it is supported and does not contradict an explicit `format`."""
        typed_extension = Path(self.filepath).suffix.lower()
        if typed_format := exporters.EXPORT_FORMATS.get(typed_extension):
            is_format_set = self.properties.is_property_set("format", ghost=False)
            if not is_format_set or typed_format.replace("gltf", "glb") == self.format:
                return typed_extension
        return f".{self.format}"

    def check(self: Any, context: Any) -> Any:
        """Give `filepath` the extension `filename_ext`, and return whether that changed it."""
        previous_filepath = self.filepath
        path = Path(previous_filepath)
        if path.name:
            has_known_extension = path.suffix.lower() in exporters.EXPORT_FORMATS
            stem = previous_filepath.removesuffix(path.suffix) if has_known_extension else previous_filepath
            self.filepath = bpy.path.ensure_ext(stem, self.filename_ext)
        return self.filepath != previous_filepath

    def run_blocking(self: Any, context: Context) -> str:
        """Export the scene, or only the active result."""
        self.check(context)
        objects = schema.get_result_objects(self.get_result(context)) if self.only_result else None
        path = _resolve_filepath(self.filepath)
        statistics = export.export(context, path, objects=objects)
        object_count = format_count(statistics.objects, "object")
        mesh_count = format_count(statistics.meshes, "mesh", "meshes")
        message = f"Wrote {path.name}: {object_count}, {mesh_count}"
        if statistics.unshared:
            message += f" ({statistics.unshared:,} more than in Blender, to keep each copy's look)"
        return ". ".join([message, *(note.removesuffix(".") for note in statistics.notes)])


class PROGRIP_OT_export_program(ExportOperator):
    """Write the parts and their poses as they are now, with every move, addition and deletion. It holds no materials"""

    bl_idname = "progrip.export_program"
    bl_label = "Save Parts File"
    filename_ext = ".progrip"

    # pyrefly: ignore[invalid-annotation]
    filter_glob: StringProperty(default="*.progrip", options={"HIDDEN"})

    def run_blocking(self: Any, context: Context) -> str:
        """Save the active result's current program."""
        program = program_io.extract_program(context, self.get_result(context))
        path = _resolve_filepath(self.filepath)
        program_file.save(program, path)
        return f"Wrote {path.name}: {format_count(len(program.parts), 'part')}"


class PROGRIP_OT_import_program(ModalOperator):
    """Build linked parts from a .progrip file"""

    bl_idname = "progrip.import_program"
    bl_label = "Open Parts File"

    # pyrefly: ignore[invalid-annotation]
    filepath: StringProperty(name="File Path", description="A .progrip file", subtype="FILE_PATH")
    # pyrefly: ignore[invalid-annotation]
    filter_glob: StringProperty(default="*.progrip", options={"HIDDEN"})

    def prompt_user(self, context: Any, event: Event) -> Any:
        """Open the file browser."""
        context.window_manager.fileselect_add(self)
        return {"RUNNING_MODAL"}

    def run_steps(self, context: Context) -> ProgressGenerator[str]:
        """Build the program at `filepath` as a new result, and select its instances."""
        settings, _ = get_settings_and_options(context)
        result = yield from program_io.import_program(context, _resolve_filepath(self.filepath), settings)
        instance_groups = queries.group_instances_by_mesh(result).values()
        view_layer.select_objects(context, [obj for instances in instance_groups for obj in instances])
        summary.clear_cache()
        return summary.get_result_summary(context, result).text


def _resolve_filepath(filepath: str) -> Path:
    """Expand Blender's "//" prefix, which makes a path relative to the .blend file."""
    if not filepath:
        raise ProgripError("No file was chosen: filepath is empty")
    return Path(bpy.path.abspath(filepath))
