"""Export of a scene to 3MF: each distinct mesh is one resource, and objects are components that refer to it."""

import re
import shutil
import tempfile
import zipfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from progrip_core import __version__
from progrip_core.geometry.arrays import FloatArray, IntArray
from progrip_core.geometry.transforms import make_affine

from ...bpy_utils import transforms
from ...bpy_utils.datablocks import get_base_name
from ...bpy_utils.mesh_arrays import read_attribute_values, read_triangle_corners
from ..file_additions import ROOT_NODE_NAME, FileAdditions, read_scalar_properties
from ..inventory import format_names
from .library import (
    BUILD_ITEM_PROPERTY,
    LENGTH_UNITS,
    OBJECT_TYPE_PROPERTY,
    PART_NUMBER_PROPERTY,
    convert_to_structures,
    create_model,
    import_library,
)
from .material_writer import MaterialWriter
from .metadata import format_text, write_metadata
from .topology import weld_boundaries

_SIGNIFICANT_DIGITS = 9  # enough for any float32
_MAX_DECIMALS = 16  # lib3mf's limit
_PLACEHOLDER_BASE = 1000
_PLACEHOLDER = re.compile(rb'transform="1 0 0 0 1 0 0 0 1 (\d+) (\d+) 1"')


class _Component(NamedTuple):
    resource: Any
    matrix: FloatArray  # (4, 4) to world space, with a positive determinant


@dataclass
class _MeshData:
    """The triangles of an evaluated mesh, in Blender units."""

    name: str
    positions: FloatArray  # (V, 3)
    triangles: IntArray  # (T, 3) vertex indices
    properties: IntArray | None  # (T, 4), as `MaterialWriter.compute_properties` returns them
    custom_properties: dict[str, Any]
    resources: dict[bool, Any] = field(default_factory=dict)  # by whether the resource is mirrored


def write_three_mf(context: Any, path: Path, additions: FileAdditions) -> list[str]:
    """Write the active scene at the current frame, and return notes for the user.

    Raises:
        RuntimeError: If lib3mf rejects the scene.
        OSError: If the file cannot be written.
    """
    with tempfile.TemporaryDirectory() as directory:
        try:
            writer = _SceneWriter(context, Path(directory), additions.hidden_objects)
            writer.add_build_items(path.stem, additions.origin)
            writer.write_file(path)
        except import_library().ELib3MFException as error:
            raise RuntimeError(str(error)) from error
    return writer.describe_limitations()


class _SceneWriter:
    """Builds the model of one scene."""

    def __init__(self, context: Any, scratch_directory: Path, hidden_objects: set[Any]) -> None:
        self._library = import_library()
        self._model = create_model()
        self._scratch_directory = scratch_directory
        self._hidden_objects = hidden_objects
        self._materials = MaterialWriter(self._model, scratch_directory)
        self._matrices: list[FloatArray] = []  # by the index in a placeholder
        self._open_mesh_names: set[str] = set()
        self._max_coordinate = 0.0

        scene = context.scene
        unit = LENGTH_UNITS.get(scene.unit_settings.length_unit, LENGTH_UNITS["MILLIMETERS"])
        self._model.SetUnit(self._library.ModelUnit[unit.library_name])
        self._scale = float(f"{scene.unit_settings.scale_length:.7g}") / unit.meters  # without float32's rounding
        write_metadata(self._model.GetMetaDataGroup(), read_scalar_properties(scene))
        self._model.GetMetaDataGroup().AddMetaData("", "Application", f"ProGRIP {__version__}", "xs:string", False)

        depsgraph = context.evaluated_depsgraph_get()
        self._placements = self._read_placements(depsgraph)
        self._world_matrices = {obj: transforms.get_world_matrix(obj.evaluated_get(depsgraph)) for obj in scene.objects}
        self._children: dict[Any, list[Any]] = defaultdict(list)
        for obj in self._world_matrices:
            self._children[obj.parent if obj.parent in self._world_matrices else None].append(obj)

    def add_build_items(self, name: str, origin: FloatArray) -> None:
        """Add the objects that were build items as such, and all others as one, since a slicer moves each item."""
        items = []
        others = []
        for obj in self._children[None]:
            if component := self._add_tree(obj):
                (items if BUILD_ITEM_PROPERTY in obj else others).append(component)
        items += [self._add_group(name, others, np.eye(4))] if len(others) > 1 else others
        if origin.any() and items:  # One root, so that a float32 reader rounds all objects alike.
            items = [self._add_group(ROOT_NODE_NAME, items, np.eye(4))._replace(matrix=make_affine(np.eye(3), origin))]
        for resource, matrix in items:
            self._model.AddBuildItem(resource, self._create_placeholder(matrix))

    def write_file(self, path: Path) -> None:
        """Write the package, with the transforms in double precision. lib3mf would round them to six digits."""
        writer = self._model.QueryWriter("3mf")
        integer_digits = int(np.floor(np.log10(self._max_coordinate or 1))) + 1
        writer.SetDecimalPrecision(min(max(_SIGNIFICANT_DIGITS - integer_digits, 1), _MAX_DECIMALS))
        draft_path = self._scratch_directory / "draft.3mf"
        writer.WriteToFile(str(draft_path))
        with zipfile.ZipFile(draft_path) as draft, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as package:
            for member in draft.infolist():
                is_large = member.file_size > zipfile.ZIP64_LIMIT // 2
                with draft.open(member) as source, package.open(member.filename, "w", force_zip64=is_large) as target:
                    if member.filename.endswith(".model"):
                        target.write(_PLACEHOLDER.sub(self._format_transform, source.read()))
                    else:
                        shutil.copyfileobj(source, target)

    def describe_limitations(self) -> list[str]:
        """Return notes on the meshes that will not print as they appear."""
        hidden_names = [obj.name for obj in self._hidden_objects if self._placements.get(obj)]
        notes = {
            "Not closed and manifold, so a slicer has to repair them": self._open_mesh_names,
            "Hidden, so stored outside the 3MF build": hidden_names,
        }
        return [f"{text}: {format_names(names)}." for text, names in notes.items() if names]

    def _read_placements(self, depsgraph: Any) -> dict[Any, list[tuple[_MeshData, FloatArray]]]:
        """Return by object the meshes that it shows, each with its (4, 4) world matrix."""
        placements: dict[Any, list[tuple[_MeshData, FloatArray]]] = defaultdict(list)
        meshes: dict[object, _MeshData | None] = {}
        for instance in depsgraph.object_instances:
            evaluated = instance.object
            matrix = transforms.get_world_matrix(instance)
            if evaluated.type != "MESH" or not instance.show_self or not transforms.compute_mean_scale(matrix) > 0:
                continue
            materials = [slot.material and slot.material.original for slot in evaluated.material_slots]
            if (key := (evaluated.data.as_pointer(), *materials)) not in meshes:
                meshes[key] = self._read_mesh(evaluated, materials)
            if mesh := meshes[key]:
                placements[(instance.parent if instance.is_instance else evaluated).original].append((mesh, matrix))
        return placements

    def _read_mesh(self, evaluated: Any, materials: list[Any]) -> _MeshData | None:
        data = evaluated.data
        if not len(data.polygons):
            return None
        positions = read_attribute_values(data.attributes["position"])
        corners, faces = read_triangle_corners(data)
        triangles = weld_boundaries(positions, read_attribute_values(data.attributes[".corner_vert"])[corners, 0])
        is_valid = (triangles != np.roll(triangles, 1, axis=1)).all(1)
        if not is_valid.any():
            return None
        vertices, indices = np.unique(triangles[is_valid], return_inverse=True)
        properties = self._materials.compute_properties(data, materials, corners[is_valid], faces[is_valid])
        original = evaluated.original.data or data
        custom_properties = read_scalar_properties(original)
        return _MeshData(original.name, positions[vertices], indices.reshape(-1, 3), properties, custom_properties)

    def _add_tree(self, obj: Any) -> _Component | None:
        """Add an object with its descendants, and return its component, or None if it has no visible mesh."""
        placements = self._placements.get(obj, [])
        components = [self._add_placement(mesh, matrix) for mesh, matrix in placements]
        properties = read_scalar_properties(obj)
        properties.pop(BUILD_ITEM_PROPERTY, None)
        if obj in self._hidden_objects and components:
            self._add_group(obj.name, components, np.eye(4), properties)
            components = []
        children = list(filter(None, map(self._add_tree, self._children.get(obj, []))))
        if (
            len(components) == 1
            and not (children or properties)
            and get_base_name(obj) == get_base_name(placements[0][0])
        ):
            return components[0]  # A component has no name of its own.
        if not (components or children):
            return None
        matrix = self._world_matrices[obj]
        matrix = _remove_reflection(matrix) if transforms.compute_mean_scale(matrix) > 0 else np.eye(4)
        return self._add_group(obj.name, components + children, matrix, properties)

    def _add_group(
        self, name: str, components: list[_Component], matrix: FloatArray, properties: dict[str, Any] | None = None
    ) -> _Component:
        group = self._model.AddComponentsObject()
        _describe_resource(group, name, properties or {})
        for resource, world_matrix in components:
            group.AddComponent(resource, self._create_placeholder(np.linalg.solve(matrix, world_matrix)))
        return _Component(group, matrix)

    def _add_placement(self, mesh: _MeshData, matrix: FloatArray) -> _Component:
        """Use a reflected copy of the mesh for a mirrored placement, which some readers would turn inside out."""
        is_mirrored = transforms.is_reflection(matrix)
        if is_mirrored not in mesh.resources:
            mesh.resources[is_mirrored] = self._add_mesh(mesh, is_mirrored)
        return _Component(mesh.resources[is_mirrored], _remove_reflection(matrix))

    def _add_mesh(self, mesh: _MeshData, is_mirrored: bool) -> Any:
        library = self._library
        corner_order = np.array([0, 2, 1] if is_mirrored else [0, 1, 2])
        positions = mesh.positions * np.array([-1 if is_mirrored else 1, 1, 1]) * self._scale
        self._max_coordinate = max(self._max_coordinate, float(np.abs(positions).max()))
        resource = self._model.AddMeshObject()
        resource.SetGeometry(
            convert_to_structures(library.Position, positions, np.float32),
            convert_to_structures(library.Triangle, mesh.triangles[:, corner_order], np.uint32),
        )
        if mesh.properties is not None:
            rows = mesh.properties[:, np.append(0, corner_order + 1)]
            resource.SetAllTriangleProperties(convert_to_structures(library.TriangleProperties, rows, np.uint32))
            resource.SetObjectLevelProperty(*rows[0, :2].tolist())
        properties = dict(mesh.custom_properties)
        object_type = library.ObjectType.__members__.get(properties.pop(OBJECT_TYPE_PROPERTY, None))
        if object_type:  # The type "other" is 0, and cannot be built.
            resource.SetType(object_type)
        elif not resource.IsManifoldAndOriented():
            self._open_mesh_names.add(mesh.name)
        _describe_resource(resource, mesh.name, properties)
        return resource

    def _create_placeholder(self, matrix: FloatArray) -> Any:
        """Return a translation that encodes the index at which `write_file` finds the (4, 4) `matrix`."""
        translation = [*divmod(len(self._matrices), _PLACEHOLDER_BASE), 1]
        self._matrices.append(matrix)
        return convert_to_structures(self._library.Transform, np.vstack([np.eye(3), translation])[None], np.float32)[0]

    def _format_transform(self, placeholder: re.Match[bytes]) -> bytes:
        matrix = self._matrices[int(placeholder[1]) * _PLACEHOLDER_BASE + int(placeholder[2])]
        linear = (b"%.9g" % value for value in (matrix[:3, :3].T.round(12) + 0).ravel().tolist())
        translation = (b"%.15g" % value for value in (matrix[:3, 3] * self._scale + 0).tolist())
        return b'transform="%s"' % b" ".join([*linear, *translation])


def _remove_reflection(matrix: FloatArray) -> FloatArray:
    return matrix @ transforms.MIRROR_X if transforms.is_reflection(matrix) else matrix


def _describe_resource(resource: Any, name: str, properties: dict[str, Any]) -> None:
    resource.SetName(format_text(name))
    if PART_NUMBER_PROPERTY in properties:
        resource.SetPartNumber(format_text(str(properties[PART_NUMBER_PROPERTY])))
    write_metadata(
        resource.GetMetaDataGroup(), {key: properties[key] for key in properties if key != PART_NUMBER_PROPERTY}
    )
