"""Detection of meshes that cannot become an Xform with parts without changing their meaning."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .definitions import MeshDefinition
from .openusd import Sdf, Usd, UsdGeom, UsdShade
from .primvars import DIRECTIONAL_ROLES, count_elements, list_primvars
from .specs import TOPOLOGY_ATTRIBUTES, has_time_samples

# The attributes that an Xform neither has nor passes on to its descendants.
MESH_ATTRIBUTES = frozenset(UsdGeom.Mesh.GetSchemaAttributeNames()) - {
    *UsdGeom.Xform.GetSchemaAttributeNames(),
    "primvars:displayColor",
    "primvars:displayOpacity",
}
# The applied schemas that have the same effect on an ancestor of the mesh.
INHERITED_SCHEMAS = (
    *("AccessibilityAPI", "CollectionAPI", "CoordSysAPI", "GeomModelAPI", "MaterialBindingAPI", "MotionAPI"),
    *("SemanticsAPI", "SemanticsLabelsAPI", "VisibilityAPI"),
)
# Prefixes of the MaterialX nodes that read positions in object space, which differs in each part.
OBJECT_SPACE_SHADERS = (
    *("ND_position", "ND_triplanarprojection", "ND_cellnoise3d", "ND_fractal3d", "ND_noise3d"),
    *("ND_unifiednoise3d", "ND_worleynoise3d"),
)
UNSUPPORTED_ARRAYS = ("accelerations", "cornerIndices", "creaseIndices", "holeIndices", "velocities")


def get_read_error(definition: MeshDefinition) -> str | None:
    """Return why the mesh is no input for inference, as a predicate of its path, or else None."""
    if not definition.visible_occurrences:
        return "is invisible, has a scale of zero, or has the purpose proxy or guide"
    points, face_sizes, corners = (
        definition.prim.GetAttribute(name).Get(definition.time) for name in TOPOLOGY_ATTRIBUTES
    )
    if not (points and face_sizes and corners):
        return "has no faces"
    if np.min(face_sizes) < 3 or np.sum(face_sizes, dtype=np.int64) != len(corners):
        return f"has faceVertexCounts that are under 3 or do not sum to {len(corners)}"
    if np.min(corners) < 0 or np.max(corners) >= len(points):
        return f"has faceVertexIndices outside the range 0 to {len(points) - 1}"
    return None


def get_replacement_error(definition: MeshDefinition) -> str | None:
    """Return why a readable mesh must stay whole, as a predicate of its path, or else None."""
    checks = (
        _find_composition_errors,
        _find_attribute_errors,
        _find_primvar_errors,
        _find_subset_errors,
        _find_material_errors,
    )
    return next((error for check in checks for error in check(definition)), None)


def _is_mesh_property(property_spec: Any) -> bool:
    """Return whether a property would lose its effect on an Xform."""
    name = property_spec.name
    is_varying = property_spec.HasInfo("interpolation") and property_spec.GetInfo("interpolation") != "constant"
    return name in MESH_ATTRIBUTES or name.startswith("subsetFamily:") or is_varying


def _find_composition_errors(definition: MeshDefinition) -> Iterator[str]:
    spec = definition.spec
    if definition.is_point_instanced:
        yield "is a prototype of a point instancer"
    if definition.is_explicit_member:
        yield "is in an explicitOnly collection, which would not include its parts"
    if spec.typeName != "Mesh" or not spec.path.IsPrimPath() or spec.instanceable:
        yield "is composed from several prim specs"
    mesh_property_names = {prop.name for prop in spec.properties if _is_mesh_property(prop)}
    subset_names = {subset.name for subset in definition.subset_specs}
    for other in definition.other_specs.values():
        if other.typeName == "Mesh":
            yield f"is also defined by {other.path}"
        for prop in other.properties:
            if _is_mesh_property(prop) or prop.name.removesuffix(":indices") in mesh_property_names:
                yield f"has an opinion on {prop.name} in {other.path}, which parts would not inherit"
        for child in other.nameChildren:
            if child.name in subset_names or child.typeName == "GeomSubset":
                yield f"has an opinion on a subset in {child.path}, which parts would not inherit"
    for opinion in (spec, *definition.other_specs.values()):
        for schema in opinion.GetInfo("apiSchemas").GetAddedOrExplicitItems():
            if schema.partition(":")[0] not in INHERITED_SCHEMAS:
                yield f"has the schema {schema}, which applies to the mesh as a whole"


def _find_attribute_errors(definition: MeshDefinition) -> Iterator[str]:
    element_counts = set(count_elements(definition.prim, definition.time).values())
    for attribute in definition.prim.GetAuthoredAttributes():
        name = attribute.GetName()
        spec = definition.spec.attributes.get(name.removesuffix(":indices"))
        if spec and _is_mesh_property(spec) and attribute.ValueMightBeTimeVarying():
            yield f"animates {name}"
        if not attribute.GetTypeName().isArray or name.startswith("primvars:"):
            continue
        values = attribute.Get(definition.time)
        if name in UNSUPPORTED_ARRAYS and values:
            yield f"has {name}, which parts cannot keep"
        if name not in MESH_ATTRIBUTES and name != "xformOpOrder" and values and len(values) in element_counts:
            yield f"has the array {name}, which may depend on the order of its points or faces"


def _find_primvar_errors(definition: MeshDefinition) -> Iterator[str]:
    element_counts = count_elements(definition.prim, definition.time)
    for primvar in list_primvars(definition.prim, definition.time):
        name = primvar.attribute.GetName()
        if name.startswith("primvars:skel:"):
            yield f"is skinned by {name}"
        elif primvar.interpolation == "constant":
            if primvar.is_normal or primvar.attribute.GetTypeName().role in DIRECTIONAL_ROLES:
                yield f"has the constant {name}, which depends on its coordinate system"
        elif primvar.attribute.HasAuthoredMetadata("unauthoredValuesIndex"):
            yield f"has unauthored values in {name}"
        elif not primvar.has_element_count(element_counts.get(primvar.interpolation, -1)):
            yield f"has values or indices in {name} that do not match the interpolation {primvar.interpolation}"


def _find_subset_errors(definition: MeshDefinition) -> Iterator[str]:
    if definition.has_targeted_subset:
        yield "has a subset that a relationship targets"
    face_count = count_elements(definition.prim, definition.time)["uniform"]
    for spec in definition.subset_specs:
        subset = UsdGeom.Subset(definition.prim.GetChild(spec.name))
        if not subset or spec.nameChildren or spec.variantSets or len(subset.GetPrim().GetPrimStack()) > 1:
            yield f"has the subset {spec.name}, which is inactive or composed from several prim specs"
            continue
        faces = np.array(subset.GetIndicesAttr().Get(definition.time) or [], np.int64)
        if subset.GetElementTypeAttr().Get() != "face" or not ((faces >= 0) & (faces < face_count)).all():
            yield f"has the subset {spec.name}, whose indices are not faces"
        if any(isinstance(prop, Sdf.AttributeSpec) and has_time_samples(prop) for prop in spec.properties):
            yield f"animates the subset {spec.name}"


def _find_material_errors(definition: MeshDefinition) -> Iterator[str]:
    prim = definition.prim
    for bound_prim in (prim, *(prim.GetChild(spec.name) for spec in definition.subset_specs)):
        material = UsdShade.MaterialBindingAPI(bound_prim).ComputeBoundMaterial("full")[0]
        for child in Usd.PrimRange(material.GetPrim(), Usd.TraverseInstanceProxies()) if material else ():
            shader = UsdShade.Shader(child)
            if shader and (shader.GetShaderId() or "").startswith(OBJECT_SPACE_SHADERS):
                yield f"has the shader {child.GetPath()}, which may read positions in object space"
