"""The meshes of a stage, grouped by the prim spec that stores their geometry.

Replacing that spec changes all of its occurrences, so instances, references and variants need no edit.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from .openusd import Usd, UsdGeom
from .specs import TOPOLOGY_ATTRIBUTES, walk_prim_specs

SpecKey = tuple[str, str]  # The layer identifier and the path.


@dataclass(eq=False)
class MeshDefinition:
    """A prim spec with mesh points, and everything on the stage that depends on it."""

    spec: Any
    time: Any  # The Usd.TimeCode at which the stage is read.
    occurrences: list[Any] = field(default_factory=list)  # The composed prims, including instance proxies.
    visible_occurrences: list[Any] = field(default_factory=list)  # Those that a final render shows at `time`.
    other_specs: dict[SpecKey, Any] = field(default_factory=dict)  # Further opinions, also in unselected variants.
    is_point_instanced: bool = False
    is_explicit_member: bool = False  # Whether a collection includes it without its descendants.
    has_targeted_subset: bool = False  # Whether a relationship targets one of its GeomSubsets.

    @property
    def prim(self) -> Any:
        """The occurrence from which the mesh is read."""
        return (self.visible_occurrences or self.occurrences)[0]

    @cached_property
    def subset_specs(self) -> list[Any]:
        """The GeomSubset children of `spec`."""
        return [child for child in self.spec.nameChildren if child.typeName == "GeomSubset"]

    @property
    def is_subdivision_surface(self) -> bool:
        """Whether the faces are a control cage, which is the default in USD."""
        return UsdGeom.Mesh(self.prim).GetSubdivisionSchemeAttr().Get() not in ("none", "bilinear")

    @property
    def is_left_handed(self) -> bool:
        """Whether the front of a face is wound clockwise."""
        return UsdGeom.Mesh(self.prim).GetOrientationAttr().Get() == "leftHanded"


def collect_mesh_definitions(stage: Any, layers: list[Any]) -> list[MeshDefinition]:
    """Return the definitions of the meshes on `stage`. `layers` includes those that only unselected variants use."""
    time = Usd.TimeCode(stage.GetStartTimeCode())
    prims = list(Usd.PrimRange.Stage(stage, Usd.TraverseInstanceProxies(Usd.PrimAllPrimsPredicate)))
    targets = {target for prim in prims for rel in prim.GetAuthoredRelationships() for target in rel.GetTargets()}
    prototype_paths = {
        target
        for prim in prims
        if prim.IsA(UsdGeom.PointInstancer)
        for target in UsdGeom.PointInstancer(prim).GetPrototypesRel().GetTargets()
    }
    explicit_members = {
        target
        for prim in prims
        for collection in Usd.CollectionAPI.GetAllCollections(prim)
        if collection.GetExpansionRuleAttr().Get() == "explicitOnly"
        for target in collection.GetIncludesRel().GetTargets()
    }
    definitions: dict[SpecKey, MeshDefinition] = {}
    for prim in (prim for prim in prims if prim.IsA(UsdGeom.Mesh)):
        stack = {_get_spec_key(spec): spec for spec in prim.GetPrimStack()}
        geometry_keys = [key for key, spec in stack.items() if "points" in spec.attributes]
        is_point_instanced = not prototype_paths.isdisjoint(prim.GetPath().GetPrefixes())
        for key in geometry_keys:
            definition = definitions.setdefault(key, MeshDefinition(stack[key], time))
            definition.other_specs |= {other: spec for other, spec in stack.items() if other != key}
            definition.is_point_instanced |= is_point_instanced
            definition.is_explicit_member |= prim.GetPath() in explicit_members
            subset_paths = [prim.GetPath().AppendChild(subset.name) for subset in definition.subset_specs]
            definition.has_targeted_subset |= not targets.isdisjoint(subset_paths)
        if geometry_keys and prim.IsActive() and (is_point_instanced or (prim.IsDefined() and not prim.IsAbstract())):
            definition = definitions[geometry_keys[0]]
            definition.occurrences.append(prim)
            if _is_rendered(prim, time):
                definition.visible_occurrences.append(prim)
    used_definitions = [definition for definition in definitions.values() if definition.occurrences]
    _add_variant_opinions(used_definitions, layers, set(stage.GetUsedLayers()))
    return used_definitions


def _get_spec_key(spec: Any) -> SpecKey:
    return spec.layer.identifier, str(spec.path)


def _is_rendered(prim: Any, time: Any) -> bool:
    imageable = UsdGeom.Imageable(prim)
    return (
        imageable.ComputeVisibility(time) != "invisible"
        and imageable.ComputePurpose() in ("default", "render")
        and imageable.ComputeLocalToWorldTransform(time).GetDeterminant3() != 0
    )


def _add_variant_opinions(definitions: list[MeshDefinition], layers: list[Any], used_layers: set[Any]) -> None:
    """Add the specs that another variant selection may compose with each mesh. They are matched by prim name."""
    specs_by_name: dict[str, list[Any]] = {}
    for layer in layers:
        for spec in walk_prim_specs(layer.pseudoRoot):
            if layer not in used_layers or spec.path.ContainsPrimVariantSelection():
                specs_by_name.setdefault(spec.path.StripAllVariantSelections().name, []).append(spec)
    for definition in definitions:
        for name in {definition.spec.name, *(prim.GetName() for prim in definition.occurrences)}:
            for spec in specs_by_name.get(name, ()):
                if not _is_independent_mesh(spec, definition.spec):
                    definition.other_specs[_get_spec_key(spec)] = spec
        definition.other_specs.pop(_get_spec_key(definition.spec), None)


def _is_independent_mesh(spec: Any, mesh_spec: Any) -> bool:
    """Return whether `spec` defines a complete mesh elsewhere or in a sibling variant, such as a level of detail."""
    is_complete = spec.typeName == "Mesh" and all(name in spec.attributes for name in TOPOLOGY_ATTRIBUTES)
    return is_complete and spec.path.StripAllVariantSelections() != mesh_spec.path
