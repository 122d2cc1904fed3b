"""What a conversion through Blender's importers and exporters loses: precision, and features."""

from pathlib import Path
from typing import Any

from progrip_core.geometry.arrays import FloatArray

from ..io import georeference, inventory
from ..io.postprocess.readers import read_file_inventory
from ..io.recentering import recenter_scene
from .job import ConversionRecord


class FidelityCheck:
    """The state of an imported scene, to compare with the output."""

    def __init__(self, scene: Any, input_path: Path, output_path: Path) -> None:
        """List the scene's features, and move it to the origin if it is distant, unless both files are .blend."""
        self._scene = scene
        self._output_path = output_path
        self._source_inventory = inventory.read_scene_inventory(scene)
        self._import_error = 0.0
        extension = input_path.suffix.lower()
        if {extension, output_path.suffix} != {".blend"}:
            location_error = recenter_scene(scene, input_path if extension == ".fbx" else None)
            self._import_error = 0.0 if extension == ".blend" else location_error  # A .blend stores float32.

    def complete_record(self, record: ConversionRecord, positions: FloatArray) -> None:
        """Note what the written output lacks, and add the rounding of the (V, 3) scene `positions` to the error."""
        if self._output_path.suffix == ".blend":
            output_inventory = inventory.read_scene_inventory(self._scene)
            if (origin := georeference.get_scene_origin(self._scene)).any():
                record.notes.append(
                    f"The model is moved by {tuple((0 - origin).tolist())}, since Blender cannot store its coordinates "
                    f'precisely. The scene property "{georeference.ORIGIN_PROPERTY}" moves it back in an export.'
                )
        elif not any(self._source_inventory.names.values()):
            output_inventory = inventory.Inventory()  # Bare geometry has no feature to look for.
        else:
            output_inventory = read_file_inventory(self._output_path)
        record.notes += inventory.describe_losses(self._source_inventory, output_inventory)
        rounding_error = self._import_error + georeference.compute_rounding_error(positions)
        if record.worst_error is not None:
            record.worst_error += rounding_error
        if record.tolerance and rounding_error > record.tolerance:
            record.notes.append(f"The coordinates are so large that rounding moves them by up to {rounding_error:.2g}.")
