"""Conversion of an instance in Blender to a mesh prim spec with the primvars, subsets and bindings of its source."""

from typing import Any

import numpy as np

from progrip_core.geometry.arrays import BoolArray

from ...bpy_utils.mesh_arrays import MeshArrays, read_attribute_values, read_mesh_arrays
from ...storage.schema import CAP_ATTRIBUTE_NAME
from ..result_instances import ResultInstance
from .materials import BINDING_PROPERTY, MaterialTable, get_baked_images
from .objects import ImportedMesh
from .openusd import Sdf, UsdShade, Vt
from .primvars import PrimvarValues, create_int_array, format_layer_name, get_corner_normals, write_primvar
from .specs import (
    NameAllocator,
    apply_binding_schema,
    bind_material,
    copy_property,
    define_prim,
    has_time_samples,
    write_attribute,
)
from .validation import MESH_ATTRIBUTES

DIRECT_BINDINGS = ("material:binding", "material:binding:preview", "material:binding:full")


class PartMeshWriter:
    """Writes the part meshes of one source mesh."""

    def __init__(self, imported: ImportedMesh, target_spec: Any, materials: MaterialTable, depsgraph: Any) -> None:
        """Prepare to replace `target_spec`, the editable copy of the source's spec, which receives baked materials."""
        self._imported = imported
        self._target_spec = target_spec
        self._materials = materials
        self._depsgraph = depsgraph
        self._baked_paths: dict[Any, Any] = {}
        definition = imported.definition
        opinions = (definition.spec, *definition.other_specs.values())
        self.child_names = NameAllocator(child.name for spec in opinions for child in spec.nameChildren)
        primvar_names = {primvar.attribute.GetName() for primvar in imported.primvars}
        self.moved_properties = [
            prop
            for prop in definition.spec.properties
            if prop.name in MESH_ATTRIBUTES
            or prop.name.startswith("subsetFamily:")
            or prop.name.removesuffix(":indices") in primvar_names
        ]
        self._repeated_properties = self._find_repeated_properties()

    @property
    def has_baked_materials(self) -> bool:
        """Whether a part that was written has a baked material."""
        return bool(self._baked_paths)

    @property
    def is_instanceable(self) -> bool:
        """Whether its parts can be USD instances, as opposed to plain references.

        All instances of a prototype have the bindings of one of them, and Blender ignores a binding on their ancestors.
        """
        definition = self._imported.definition
        is_bound = bool(UsdShade.MaterialBindingAPI(definition.prim).ComputeBoundMaterial()[0])
        if is_bound and not any(prop.name in DIRECT_BINDINGS for prop in self._repeated_properties):
            return False
        return len(definition.occurrences) == 1 or not (is_bound or definition.subset_specs)

    def write_mesh(self, instance: ResultInstance, mesh_spec: Any) -> None:
        """Fill an empty prim spec of type Mesh."""
        arrays = self._read_arrays(instance.obj)
        for prop in (*self.moved_properties, *self._repeated_properties):
            copy_property(prop, mesh_spec)
        if any(prop.name in DIRECT_BINDINGS for prop in self._repeated_properties):
            apply_binding_schema(mesh_spec)
        _write_geometry(mesh_spec, arrays)
        for primvar in self._imported.primvars:
            values = primvar.decode_layer(arrays, instance.pose)
            write_primvar(mesh_spec, primvar.attribute.GetName(), primvar.attribute.GetTypeName(), values)
        if (cap_layer := arrays.layers.get(CAP_ATTRIBUTE_NAME)) and cap_layer.values.any():
            is_cap = PrimvarValues(Vt.BoolArray.FromNumpy(cap_layer.values[:, 0].copy()), None, "uniform")
            write_primvar(mesh_spec, f"primvars:{CAP_ATTRIBUTE_NAME}", Sdf.ValueTypeNames.BoolArray, is_cap)
        if instance.is_implicit:  # A decoded surface is not a control cage, and has normals of its own.
            write_attribute(mesh_spec, "subdivisionScheme", Sdf.ValueTypeNames.Token, "none", is_uniform=True)
            normals = PrimvarValues(Vt.Vec3fArray.FromNumpy(get_corner_normals(arrays)), None, "faceVarying")
            if not any(primvar.is_normal for primvar in self._imported.primvars):
                write_primvar(mesh_spec, "normals", Sdf.ValueTypeNames.Normal3fArray, normals)
        self._write_subsets(mesh_spec, arrays, [slot.material for slot in instance.obj.material_slots])

    def _find_repeated_properties(self) -> list[Any]:
        """Return the inherited properties that the parts also get, for applications that read only the mesh prim.

        A property that is animated or has another opinion is omitted, since the copy would mask its changes.
        """
        definition = self._imported.definition
        overridden = {prop.name for spec in definition.other_specs.values() for prop in spec.properties}
        overridden |= {attribute.name for attribute in definition.spec.attributes if has_time_samples(attribute)}
        overridden = {name.removesuffix(":indices") for name in overridden}
        binding_names = {name for name in definition.spec.relationships.keys() if name not in DIRECT_BINDINGS}  # noqa: SIM118
        repeats_bindings = not any(name.startswith("material:binding") for name in overridden | binding_names)
        return [
            prop
            for prop in definition.spec.properties
            if prop not in self.moved_properties
            and prop.name.removesuffix(":indices") not in overridden
            and (prop.name.startswith("primvars:") or (repeats_bindings and prop.name in DIRECT_BINDINGS))
        ]

    def _read_arrays(self, obj: Any) -> MeshArrays:
        """Read the instance's own attributes on the part's common vertices, with the winding of the source."""
        arrays = read_mesh_arrays((obj.evaluated_get(self._depsgraph) if obj.modifiers else obj).data, [])
        arrays.mesh.vertices[:] = read_attribute_values(obj.data.attributes["position"])
        return arrays.flip_faces() if self._imported.definition.is_left_handed else arrays

    def _write_subsets(self, mesh_spec: Any, arrays: MeshArrays, slot_materials: list[Any]) -> None:
        """Write the source's subsets that have faces in this part, and bind baked materials."""
        subset_specs = {spec.name: spec for spec in self._imported.definition.subset_specs}
        face_masks: dict[tuple[str | None, Any], BoolArray] = {}  # By source subset and baked material.
        for name in sorted(subset_specs.keys() - self._imported.slot_subsets):
            face_masks[name, None] = arrays.layers[format_layer_name(name)].values[:, 0]
        for slot in np.unique(arrays.face_material_indices).tolist():
            material = slot_materials[slot]
            subset_name = self._imported.binding_subsets[material[BINDING_PROPERTY]]
            key = (subset_name, material if get_baked_images(material) else None)
            face_masks[key] = face_masks.get(key, False) | (arrays.face_material_indices == slot)
        names = NameAllocator(subset_specs)
        for (name, baked_material), face_mask in face_masks.items():
            if not face_mask.any() or not (name or baked_material):
                continue
            if not name and face_mask.all():
                bind_material(mesh_spec, self._get_baked_path(baked_material))
                continue
            spec_name = names.allocate_name(f"{name or 'faces'}_baked") if baked_material or not name else name
            spec = _create_subset(mesh_spec, spec_name, subset_specs.get(name))
            indices = create_int_array(np.flatnonzero(face_mask))
            write_attribute(spec, "indices", Sdf.ValueTypeNames.IntArray, indices)
            if baked_material:
                bind_material(spec, self._get_baked_path(baked_material))

    def _get_baked_path(self, material: Any) -> Any:
        if material not in self._baked_paths:
            name = self.child_names.allocate_name(material.name)
            self._baked_paths[material] = self._materials.write_baked_material(material, self._target_spec, name)
        return self._baked_paths[material]


def _write_geometry(mesh_spec: Any, arrays: MeshArrays) -> None:
    mesh = arrays.mesh
    points = mesh.vertices.astype(np.float32)
    types = Sdf.ValueTypeNames
    for name, type_name, value in (
        ("points", types.Point3fArray, Vt.Vec3fArray.FromNumpy(points)),
        ("extent", types.Float3Array, Vt.Vec3fArray.FromNumpy(np.stack([points.min(0), points.max(0)]))),
        ("faceVertexCounts", types.IntArray, create_int_array(mesh.face_sizes)),
        ("faceVertexIndices", types.IntArray, create_int_array(mesh.corners)),
    ):
        write_attribute(mesh_spec, name, type_name, value)


def _create_subset(mesh_spec: Any, name: str, source_spec: Any) -> Any:
    """Create a copy of the subset `source_spec`, or a new material subset if that is None."""
    spec = define_prim(mesh_spec, name, "GeomSubset")
    if source_spec is None:
        write_attribute(spec, "familyName", Sdf.ValueTypeNames.Token, "materialBind", is_uniform=True)
        return spec
    Sdf.CopySpec(source_spec.layer, source_spec.path, spec.layer, spec.path)
    return spec
