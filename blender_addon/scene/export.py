"""Export to glTF, FBX, USD and 3MF, preserving appearance and all the instancing that each format supports."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from bpy.types import Object

from progrip_core.errors import ProgripError

from ..bpy_utils.view_layer import ensure_object_mode
from ..io.export_scene import ExportCounts, ExportScene
from ..io.exporters import EXPORT_FORMATS, ExportFormat, run_exporter
from ..io.file_additions import FileAdditions
from ..io.georeference import get_scene_origin


def export(
    context: Any,
    path: str | os.PathLike[str],
    format: ExportFormat | None = None,
    objects: Iterable[Object] | None = None,
) -> ExportCounts:
    """Write objects to a file, and leave the scene unchanged.

    Args:
        context: Blender's context.
        path: Output file.
        format: File format. The default follows the extension of `path`.
        objects: Objects to write. The default is all objects of the view layer.

    Raises:
        ProgripError: If the extension is unsupported or the file cannot be written.
    """
    path = Path(path)
    export_format = format or EXPORT_FORMATS.get(path.suffix.lower())
    if not export_format:
        raise ProgripError(f"Cannot export {path.name}: the extension must be one of {', '.join(EXPORT_FORMATS)}")
    ensure_object_mode(context)
    context.view_layer.update()
    with ExitStack() as undo_stack:
        export_scene = ExportScene(context, context.view_layer.objects if objects is None else objects, undo_stack)
        export_scene.reveal_hidden_objects()
        export_scene.bake_shape_keys()
        counts = export_scene.share_meshes(keep_attributes=export_format == "usd")
        if export_format == "usd":
            export_scene.create_collection_instances()
        export_scene.split_shears()
        export_scene.remove_records()
        additions = FileAdditions(get_scene_origin(context.scene), export_scene.hidden_objects)
        export_scene.activate_scene()
        export_scene.extend_frame_range()
        try:
            notes = run_exporter(context, path, export_format, additions)
        except (RuntimeError, OSError) as error:
            cause = str(error).partition("Location:")[0].strip().splitlines()[-1]
            raise ProgripError(f"Cannot write {path.name}: {cause}") from None
    return replace(counts, notes=tuple(notes))
