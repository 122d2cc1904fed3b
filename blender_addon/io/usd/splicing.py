"""Replacement of mesh prim specs by Xforms that hold the instances of their parts.

The Xform keeps the path, metadata, transform, visibility, bindings and all other properties of the mesh.
"""

import hashlib
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from progrip_core.geometry.arrays import FloatArray

from ...bpy_utils import transforms
from ...instancing.override_nodes import has_override_modifier
from ..result_instances import ResultInstance
from .layers import LayerSet
from .materials import MaterialTable
from .objects import ImportedMesh
from .openusd import Gf, Sdf
from .part_meshes import PartMeshWriter
from .sharing import GEOMETRY_CLASS_NAME, share_geometry
from .specs import NameAllocator, compute_property_digest, define_prim, write_attribute

PROTOTYPE_CLASS_NAME = "ProGRIP_Parts"
SCRATCH_PRIM_NAME = "ProGRIP_Scratch"  # No binding may target it, since a copy remaps such targets.


@dataclass(eq=False)
class _Appearance:
    """A part mesh with particular primvars and bindings, in one layer."""

    spec: Any  # In the scratch layer.
    name: str
    prototype_path: Any = None


@dataclass(frozen=True, eq=False)
class _Replacement:
    spec: Any  # The editable copy of the source mesh.
    writer: PartMeshWriter
    instances: list[tuple[ResultInstance, _Appearance]]


class MeshSplicer:
    """Edits the layer copies of one stage: call `add_mesh` for each mesh to replace, then `apply_edits`."""

    def __init__(self, layers: LayerSet, materials: MaterialTable, depsgraph: Any) -> None:
        """Read the result from `depsgraph`."""
        self._layers = layers
        self._materials = materials
        self._depsgraph = depsgraph
        self._scratch_layer = Sdf.Layer.CreateAnonymous()
        self._scratch_names = NameAllocator()
        self._root_names = NameAllocator(name for layer in layers.layers for name in layer.rootPrims.keys())  # noqa: SIM118
        self._appearances: dict[tuple[Any, bytes], _Appearance] = {}
        self._replacements: list[_Replacement] = []
        self._prototype_roots: dict[Any, Any] = {}  # By layer.
        self._prototype_names = NameAllocator()
        self._mesh_specs: list[Any] = []

    @property
    def has_baked_materials(self) -> bool:
        """Whether any part has a baked material."""
        return any(replacement.writer.has_baked_materials for replacement in self._replacements)

    def add_mesh(self, imported: ImportedMesh, instances: list[ResultInstance]) -> None:
        """Convert the instances that replace a mesh."""
        source_spec = imported.definition.spec
        spec = self._layers.get_editable_copy(source_spec.layer).GetPrimAtPath(source_spec.path)
        writer = PartMeshWriter(imported, spec, self._materials, self._depsgraph)
        depends_on_pose = any(primvar.is_directional for primvar in imported.primvars)
        appearances: dict[object, _Appearance] = {}
        pairs = []
        for instance in instances:
            obj = instance.obj
            source = obj if has_override_modifier(obj) else obj.data
            key = instance if depends_on_pose else (source, *(slot.material for slot in obj.material_slots))
            if key not in appearances:
                appearances[key] = self._create_appearance(writer, instance, spec.layer)
            pairs.append((instance, appearances[key]))
        self._replacements.append(_Replacement(spec, writer, pairs))

    def apply_edits(self) -> None:
        """Replace the meshes. An appearance with several users becomes a prototype that they reference."""
        user_counts = Counter(appearance for item in self._replacements for _, appearance in item.instances)
        for replacement in self._replacements:
            self._replace_mesh(replacement, user_counts)
        if edited_layers := {spec.layer for spec in self._mesh_specs}:
            library = edited_layers.pop() if len(edited_layers) == 1 else self._layers.library
            share_geometry(self._mesh_specs, library, self._root_names.allocate_name(GEOMETRY_CLASS_NAME))

    def _create_appearance(self, writer: PartMeshWriter, instance: ResultInstance, layer: Any) -> _Appearance:
        """Convert an instance's mesh, and return an existing appearance of `layer` if one is equal."""
        spec = define_prim(self._scratch_layer, self._scratch_names.allocate_name(SCRATCH_PRIM_NAME), "Mesh")
        writer.write_mesh(instance, spec)
        digest = hashlib.sha1(repr(spec.nameChildren.keys()).encode())
        for prim_spec in (spec, *spec.nameChildren):
            digest.update(b"".join(sorted(map(compute_property_digest, prim_spec.properties))))
        return self._appearances.setdefault((layer, digest.digest()), _Appearance(spec, instance.obj.data.name))

    def _replace_mesh(self, replacement: _Replacement, user_counts: Counter[_Appearance]) -> None:
        spec = replacement.spec
        writer = replacement.writer
        spec.typeName = "Xform"
        for prop in writer.moved_properties:
            spec.RemoveProperty(spec.properties[prop.name])
        for subset in [child for child in spec.nameChildren if child.typeName == "GeomSubset"]:
            del spec.nameChildren[subset.name]
        is_instanceable = writer.is_instanceable
        assembly_specs = {}
        for instance, appearance in replacement.instances:
            parent = spec
            pose = instance.pose
            if instance.assembly_pose is not None:
                if instance.assembly not in assembly_specs:
                    name = writer.child_names.allocate_name(instance.assembly.name)
                    assembly_specs[instance.assembly] = define_prim(spec, name, "Xform")
                    _write_transform(assembly_specs[instance.assembly], instance.assembly_pose)
                parent = assembly_specs[instance.assembly]
                pose = np.linalg.solve(instance.assembly_pose, pose)
            name = writer.child_names.allocate_name(appearance.name)
            if user_counts[appearance] == 1:
                child = self._copy_mesh(appearance, parent, name)
            else:
                child = define_prim(parent, name, "Xform")
                child.referenceList.Prepend(Sdf.Reference("", self._get_prototype_path(appearance, spec.layer)))
                if is_instanceable:
                    child.instanceable = True
            _write_transform(child, pose)

    def _get_prototype_path(self, appearance: _Appearance, layer: Any) -> Any:
        """Return the prototype of an appearance, which is created on first use."""
        if appearance.prototype_path is None:
            if layer not in self._prototype_roots:
                root_name = self._root_names.allocate_name(PROTOTYPE_CLASS_NAME)
                self._prototype_roots[layer] = Sdf.PrimSpec(layer, root_name, Sdf.SpecifierClass)
            name = self._prototype_names.allocate_name(appearance.name)
            prototype = define_prim(self._prototype_roots[layer], name, "Xform")
            self._copy_mesh(appearance, prototype, name)
            appearance.prototype_path = prototype.path
        return appearance.prototype_path

    def _copy_mesh(self, appearance: _Appearance, parent: Any, name: str) -> Any:
        path = parent.path.AppendChild(name)
        Sdf.CopySpec(self._scratch_layer, appearance.spec.path, parent.layer, path)
        self._mesh_specs.append(parent.layer.GetPrimAtPath(path))
        return self._mesh_specs[-1]


def _write_transform(prim_spec: Any, matrix: FloatArray) -> None:
    """Give a prim spec a (4, 4) local transform. USD multiplies row vectors."""
    if not transforms.is_identity(matrix):
        write_attribute(prim_spec, "xformOp:transform", Sdf.ValueTypeNames.Matrix4d, Gf.Matrix4d(matrix.T.tolist()))
        write_attribute(
            prim_spec, "xformOpOrder", Sdf.ValueTypeNames.TokenArray, ["xformOp:transform"], is_uniform=True
        )
