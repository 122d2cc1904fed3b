"""Import of a 3MF model: build items and components become objects, and those of one mesh are linked duplicates."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import bpy
import numpy as np
from mathutils import Matrix

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import FloatArray
from progrip_core.geometry.transforms import make_affine
from progrip_core.validation import validate_triangle_count

from ...bpy_utils import transforms
from ...bpy_utils.mesh_arrays import AttributeLayer, write_attribute_layer
from ..inventory import format_names
from ..preflight.common import PreflightResult
from ..two_sided_faces import validate_keeping_back_faces
from ..visibility import HIDDEN_PROPERTY
from .library import (
    BUILD_ITEM_PROPERTY,
    LENGTH_UNITS,
    OBJECT_TYPE_PROPERTY,
    PART_NUMBER_PROPERTY,
    convert_to_array,
    import_library,
    iterate_items,
    read_model,
    set_scene_unit,
)
from .material_reader import MaterialReader
from .metadata import read_metadata


@dataclass(frozen=True)
class ReaderConfig:
    """Limits on a model, whose nested components can multiply exponentially."""

    max_object_count: int = 1_000_000


DEFAULT_CONFIG = ReaderConfig()


def import_three_mf(preflight: PreflightResult, scratch_directory: Path, config: ReaderConfig = DEFAULT_CONFIG) -> None:
    """Add a model to the scene, in meters, and complete `preflight` with its metadata, face count and notes.

    Raises:
        ProgripError: If the file is invalid or too large.
    """
    model, warnings = read_model(preflight.path)
    try:
        reader = _ModelReader(model, preflight, scratch_directory)
        reader.create_objects(config)
    except (import_library().ELib3MFException, ValueError) as error:
        raise ProgripError(f"The file is not valid 3MF ({error})") from error
    preflight.notes += reader.describe_losses()
    if warnings := [warning for warning in warnings if "UUID" not in warning]:  # A missing UUID loses nothing.
        causes = "; ".join(warning.removesuffix(".") for warning in warnings)
        preflight.notes.append(f"Not read: data that 3MF does not define, such as a slicer's painting ({causes}).")


class _ModelReader:
    """Creates the datablocks of one model."""

    def __init__(self, model: Any, preflight: PreflightResult, scratch_directory: Path) -> None:
        self._model = model
        self._preflight = preflight
        self._materials = MaterialReader(model, scratch_directory)
        unit_name = import_library().ModelUnit(model.GetUnit()).name
        blender_name, unit = next(item for item in LENGTH_UNITS.items() if item[1].library_name == unit_name)
        set_scene_unit(bpy.context.scene, blender_name)
        self._meters_per_unit = unit.meters
        self._foreign_metadata_names: set[str] = set()
        preflight.scene_properties = self._read_properties(model)
        self._resources = {resource.GetUniqueResourceID(): resource for resource in iterate_items(model.GetObjects())}
        self._components = {key: self._read_components(resource) for key, resource in self._resources.items()}
        self._meshes: dict[int, Any] = {}

    def create_objects(self, config: ReaderConfig) -> None:
        """Create each build item, and a hidden object for each resource that nothing uses."""
        items = list(iterate_items(self._model.GetBuildItems()))
        item_ids = [item.GetObjectResource().GetUniqueResourceID() for item in items]
        used_ids = {*item_ids, *(key for components in self._components.values() for key, _ in components)}
        unused_ids = [key for key in self._resources if key not in used_ids]
        self._validate_size([*item_ids, *unused_ids], config)
        for item, resource_id in zip(items, item_ids, strict=True):
            obj = self._create_tree(resource_id, self._convert_transform(item.GetObjectTransform()), None)
            _set_properties(obj, self._read_properties(item))
            while obj.parent:
                obj = obj.parent
            obj[BUILD_ITEM_PROPERTY] = True
        for resource_id in unused_ids:
            self._create_tree(resource_id, np.eye(4), None)[HIDDEN_PROPERTY] = True

    def describe_losses(self) -> list[str]:
        """Return a note for the features that Blender has no counterpart of."""
        meshes = [resource for resource in self._resources.values() if resource.IsMeshObject()]
        losses = {
            "beam lattices": any(mesh.BeamLattice().GetBeamCount() for mesh in meshes),
            "triangle sets": any(mesh.GetTriangleSetCount() for mesh in meshes),
            "slices": self._model.GetSliceStacks().Count(),
            "volumetric data": self._model.GetFunctions().Count(),
            "the lower layers of layered materials": self._materials.has_dropped_layers,
            f"the metadata {format_names(self._foreign_metadata_names)}": self._foreign_metadata_names,
        }
        lost_features = [feature for feature, is_lost in losses.items() if is_lost]
        return [f"Not read: {'; '.join(lost_features)}."] if lost_features else []

    def _validate_size(self, root_ids: list[int], config: ReaderConfig) -> None:
        @cache
        def count_objects(resource_id: int) -> int:  # lib3mf rejects cycles.
            return 1 + sum(count_objects(key) for key, _ in self._components[resource_id])

        if (count := sum(map(count_objects, root_ids))) > config.max_object_count:
            raise ProgripError(f"The file has {count:,} components, and the limit is {config.max_object_count:,}")
        meshes = (resource for resource in self._resources.values() if resource.IsMeshObject())
        validate_triangle_count(sum(mesh.GetTriangleCount() for mesh in meshes))

    def _read_components(self, resource: Any) -> list[tuple[int, FloatArray]]:
        count = resource.GetComponentCount() if resource.IsComponentsObject() else 0
        return [
            (component.GetObjectResource().GetUniqueResourceID(), self._convert_transform(component.GetTransform()))
            for component in (resource.GetComponent(index) for index in range(count))
        ]

    def _convert_transform(self, transform: Any) -> FloatArray:
        rows = convert_to_array([transform], np.float32, 3).astype(np.float64)
        if not np.isfinite(rows).all():
            raise ValueError("a transform is not finite")
        return make_affine(rows[:3].T, rows[3] * self._meters_per_unit)

    def _read_properties(self, owner: Any) -> dict[str, Any]:
        properties, foreign_names = read_metadata(owner.GetMetaDataGroup())
        self._foreign_metadata_names.update(foreign_names)
        if owner is not self._model and (part_number := owner.GetPartNumber()):
            properties[PART_NUMBER_PROPERTY] = part_number
        return properties

    def _create_tree(self, resource_id: int, matrix: FloatArray, parent: Any) -> Any:
        """Create the object of a resource with its descendants. A group of one mesh is that mesh under its name."""
        resource = self._resources[resource_id]
        components = self._components[resource_id]
        mesh = None
        if resource.IsMeshObject():
            mesh = self._get_mesh(resource_id)
        elif len(components) == 1 and self._resources[components[0][0]].IsMeshObject():
            mesh = self._get_mesh(components[0][0])
            matrix = matrix @ components[0][1]
            components = []
        name = resource.GetName() or (mesh.name if mesh else self._preflight.path.stem)
        obj = _create_object(name, mesh, matrix, parent)
        if not resource.IsMeshObject():
            _set_properties(obj, self._read_properties(resource))
        for component_id, component_matrix in components:
            self._create_tree(component_id, component_matrix, obj)
        return obj

    def _get_mesh(self, resource_id: int) -> Any:
        resource = self._resources[resource_id]
        if resource_id in self._meshes or not resource.GetTriangleCount():
            return self._meshes.get(resource_id)
        positions = convert_to_array(resource.GetVertices(), np.float32, 3).astype(np.float64) * self._meters_per_unit
        corners = convert_to_array(resource.GetTriangleIndices(), np.uint32, 1)
        mesh: Any = bpy.data.meshes.new(resource.GetName() or self._preflight.path.stem)
        mesh.vertices.add(len(positions))
        mesh.loops.add(len(corners))
        mesh.polygons.add(len(corners) // 3)
        mesh.polygons.foreach_set("loop_start", np.arange(0, len(corners), 3, dtype=np.int32))
        write_attribute_layer(mesh, "position", AttributeLayer("POINT", "FLOAT_VECTOR", positions))
        write_attribute_layer(mesh, ".corner_vert", AttributeLayer("CORNER", "INT", corners))
        mesh.update(calc_edges=True)
        mesh.shade_flat()
        self._materials.assign_properties(resource, mesh)
        validate_keeping_back_faces(mesh)
        _set_properties(mesh, self._read_properties(resource))
        if (object_type := import_library().ObjectType(resource.GetType()).name) != "Model":
            mesh[OBJECT_TYPE_PROPERTY] = object_type
        self._preflight.declared_face_count += len(corners) // 3
        self._meshes[resource_id] = mesh
        return mesh


def _create_object(name: str, mesh: Any, matrix: FloatArray, parent: Any) -> Any:
    is_singular = transforms.compute_mean_scale(matrix) == 0
    if not is_singular and transforms.has_shear(matrix):
        outer_matrix, matrix = transforms.split_shear(matrix)
        parent = _create_object(f"{name} stretch", None, outer_matrix, parent)
    obj: Any = bpy.data.objects.new(name, mesh)
    obj.parent = parent
    if is_singular:
        obj.matrix_basis = Matrix(matrix.tolist())
    else:
        transforms.set_matrix_basis(obj, matrix)
    scene: Any = bpy.context.scene
    scene.collection.objects.link(obj)
    return obj


def _set_properties(datablock: Any, properties: dict[str, Any]) -> None:
    for name, value in properties.items():
        datablock[name] = value
