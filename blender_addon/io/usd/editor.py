"""Conversion of a USD file to USD by editing its layers, so that only the converted meshes change."""

import tempfile
import zipfile
from collections import Counter
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import bpy
from bpy.types import Collection

from progrip_core.errors import ProgripError
from progrip_core.settings import Settings
from progrip_core.validation import validate_triangle_count

from ...extraction.evaluation import has_multiple_components
from ...formatting import describe_growth
from ..georeference import add_scene_origin
from ..preflight.validation import validate_input_file
from ..result_instances import collect_instances, has_implicit_parts
from .definitions import MeshDefinition, collect_mesh_definitions
from .layers import LayerSet
from .materials import MaterialTable
from .objects import MESH_PROPERTY, ImportedMesh, create_objects, read_appearance, read_mesh, select_stage_origin
from .openusd import Tf, Usd
from .splicing import MeshSplicer
from .validation import get_read_error, get_replacement_error

# Yields every mesh as one part, without the network.
PASS_THROUGH_SETTINGS = Settings(find="loose", smallest_part=100)


class UsdEditor:
    """One USD file during a conversion: call `import_meshes`, build a result, and call `write_result`."""

    def __init__(self, path: Path, notes: list[str]) -> None:
        """Open the stage at `path`, and replace Blender's current file. `notes` receives the messages for the user.

        Raises:
            ProgripError: If the file is invalid.
        """
        bpy.ops.wm.read_homefile(use_empty=True, use_factory_startup=True)
        self._scratch = tempfile.TemporaryDirectory(dir=bpy.app.tempdir)
        scratch_directory = Path(self._scratch.name).resolve()
        self._notes = notes
        self._stage = _open_stage(path, scratch_directory)
        self._layers = LayerSet(self._stage.GetRootLayer())
        self._materials = MaterialTable(scratch_directory)
        self._meshes: list[ImportedMesh] = []
        self.has_convertible_meshes = False  # Whether `import_meshes` has added any to the scene.
        external_paths = [file for file in self._layers.dependency_paths if scratch_directory not in file.parents]
        self._input_bytes = sum(file.stat().st_size for file in (path, *external_paths))
        self.sidecar_paths = [*external_paths, *self._layers.missing_paths]
        notes += [f'The file "{missing.name}" is missing.' for missing in self._layers.missing_paths]

    def import_meshes(self, settings: Settings) -> Settings:
        """Add the replaceable meshes to the scene, and return the settings for their inference.

        If no mesh is replaceable, the scene gets all readable ones, for the program and the preview.

        Raises:
            ProgripError: If the stage has no mesh, or only damaged ones.
        """
        errors: dict[MeshDefinition, str] = {}
        readable_meshes = []
        for definition in collect_mesh_definitions(self._stage, self._layers.layers):
            if error := get_read_error(definition):
                errors[definition] = error
                continue
            readable_meshes.append(read_mesh(definition))
            if not self._layers.get_editable_copy(definition.spec.layer):
                errors[definition] = "is in a referenced package or in a file of another format"
            elif error := get_replacement_error(definition):
                errors[definition] = error
        self._meshes = [imported for imported in readable_meshes if imported.definition not in errors]
        keeps_cages = settings.geometry == "source"
        if keeps_cages and _is_single_cage(self._meshes):
            errors[self._meshes.pop().definition] = (
                "is one connected subdivision surface, whose shape a cut would change"
            )
        messages = [f'"{definition.prim.GetPath()}" {error}' for definition, error in errors.items()]
        if not readable_meshes and all(definition.visible_occurrences for definition in errors):
            raise ProgripError(messages[0] if messages else "The file has no faces")
        self._notes += [f"Left unchanged: {message}." for message in messages]
        self.has_convertible_meshes = bool(readable_meshes)
        if not readable_meshes:
            return settings

        scene_meshes = self._meshes or readable_meshes
        meshes = [imported.arrays.mesh for imported in scene_meshes]
        validate_triangle_count(sum(len(mesh.corners) - 2 * len(mesh.face_sizes) for mesh in meshes))
        for imported in self._meshes:
            read_appearance(imported)
        cages = {imported for imported in self._meshes if keeps_cages and imported.definition.is_subdivision_surface}
        if cages and settings.find != "loose":
            self._notes.append(f"Subdivision surfaces, which are split only into their components: {len(cages):,}.")
        context: Any = bpy.context
        root = bpy.data.objects.new("Stage", None)
        context.scene.collection.objects.link(root)
        origin = select_stage_origin(scene_meshes)
        add_scene_origin(context.scene, origin)
        for index, imported in enumerate(scene_meshes):
            create_objects(imported, index, self._materials, root, origin, imported in cages)
        context.view_layer.update()
        return settings if self._meshes else PASS_THROUGH_SETTINGS

    def write_result(self, context: Any, result: Collection, path: Path) -> None:
        """Write the stage to `path`, with the parts of `result` in place of the meshes that they were found in.

        Raises:
            ProgripError: If a file cannot be written.
        """
        splicer = MeshSplicer(self._layers, self._materials, context.evaluated_depsgraph_get())
        instances_by_mesh = collect_instances(result, MESH_PROPERTY)
        # A mesh that the implicit parts of its neighbors cover has no instance, and stays as it is.
        mesh_instances = {
            imported: instances_by_mesh[index]
            for index, imported in enumerate(self._meshes)
            if index in instances_by_mesh
        }
        instance_counts = Counter(instance.part_index for instance in chain.from_iterable(mesh_instances.values()))
        part_prim_count = 0
        for imported, instances in mesh_instances.items():
            first = instances[0]
            if len(instances) > 1 or instance_counts[first.part_index] > 1 or first.is_implicit:
                splicer.add_mesh(imported, instances)
                part_prim_count += len(instances)
        splicer.apply_edits()
        causes = {
            "baked images": splicer.has_baked_materials,
            "the meshes of implicit parts": has_implicit_parts(instances_by_mesh),
            f"the prims of the parts ({part_prim_count:,}) and the vertices at their borders": part_prim_count,
        }
        self.write_stage(path, causes)

    def write_stage(self, path: Path, growth_causes: Mapping[str, int] | None = None) -> None:
        """Write the layers as they are. If they are larger than the input, add a note with `growth_causes`."""
        added_bytes = sum(file.stat().st_size for file in self._layers.write_files(path)) - self._input_bytes
        self._scratch.cleanup()
        default_cause = "the encoding and asset paths of the binary USD that holds the same data"
        self._notes += describe_growth(added_bytes, growth_causes or {}, default_cause)


def _open_stage(path: Path, scratch_directory: Path) -> Any:
    """Open a validated file with all payloads. A package is extracted, so that its layers are ordinary files."""
    root_path = validate_input_file(path, scratch_directory).path
    try:
        if path.suffix.lower() == ".usdz":
            with zipfile.ZipFile(root_path) as package:
                extracted_paths = [
                    package.extract(member, scratch_directory / "package") for member in package.infolist()
                ]
            root_path = Path(extracted_paths[0])
        stage = Usd.Stage.Open(str(root_path))
        stage.Reload()  # An earlier job of this process may still hold a layer that has changed on disk.
    except (Tf.ErrorException, zipfile.BadZipFile, IndexError) as error:
        raise ProgripError("OpenUSD cannot read the file. It may be damaged or cut short") from error
    return stage


def _is_single_cage(meshes: list[ImportedMesh]) -> bool:
    """Return whether the input is a single object that is one connected subdivision surface."""
    if len(meshes) != 1 or len(meshes[0].definition.visible_occurrences) > 1:
        return False
    return meshes[0].definition.is_subdivision_surface and not has_multiple_components(meshes[0].arrays)
