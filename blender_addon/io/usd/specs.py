"""Operations on the specs of a USD layer."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from .openusd import Sdf, Tf

TOPOLOGY_ATTRIBUTES = ("points", "faceVertexCounts", "faceVertexIndices")


class NameAllocator:
    """Generates valid prim names that are unique among siblings."""

    def __init__(self, used_names: Iterable[str] = ()) -> None:
        """Reserve `used_names`."""
        self._used_names = set(used_names)
        self._last_suffixes: dict[str, int] = {}

    def allocate_name(self, label: str) -> str:
        """Return `label` as an identifier, with a numeric suffix if that is in use."""
        stem = Tf.MakeValidIdentifier(label)
        name = stem
        while name in self._used_names:
            self._last_suffixes[stem] = self._last_suffixes.get(stem, 1) + 1
            name = f"{stem}_{self._last_suffixes[stem]}"
        self._used_names.add(name)
        return name


def walk_prim_specs(parent: Any) -> Iterator[Any]:
    """Yield the descendants of a prim spec or pseudo-root, including all variants and their contents."""
    variants = [variant.primSpec for variant_set in parent.variantSets for variant in variant_set.variantList]
    for child in (*parent.nameChildren, *variants):
        yield child
        yield from walk_prim_specs(child)


def define_prim(parent: Any, name: str, type_name: str) -> Any:
    """Create a child prim spec with the specifier `def`."""
    return Sdf.PrimSpec(parent, name, Sdf.SpecifierDef, type_name)


def write_attribute(prim_spec: Any, name: str, type_name: Any, value: Any, is_uniform: bool = False) -> Any:
    """Give an attribute spec one value at all times, and return the spec. It is created if absent."""
    variability = Sdf.VariabilityUniform if is_uniform else Sdf.VariabilityVarying
    attribute = prim_spec.attributes.get(name) or Sdf.AttributeSpec(prim_spec, name, type_name, variability)
    attribute.default = value
    attribute.ClearInfo("timeSamples")
    return attribute


def copy_property(source: Any, prim_spec: Any) -> Any:
    """Copy a property spec to another prim spec, and return the copy. A relationship keeps its targets."""
    path = prim_spec.path.AppendProperty(source.name)
    Sdf.CopySpec(source.layer, source.path, prim_spec.layer, path)
    copy = prim_spec.layer.GetPropertyAtPath(path)
    if isinstance(source, Sdf.RelationshipSpec):  # CopySpec remaps the targets that are inside the source prim.
        copy.targetPathList.ClearEditsAndMakeExplicit()
        copy.targetPathList.explicitItems = source.targetPathList.GetAddedOrExplicitItems()
    return copy


def bind_material(prim_spec: Any, material_path: Any) -> None:
    """Replace the all-purpose material binding of a prim spec."""
    name = "material:binding"
    relationship = prim_spec.relationships.get(name) or Sdf.RelationshipSpec(prim_spec, name, custom=False)
    relationship.targetPathList.ClearEditsAndMakeExplicit()
    relationship.targetPathList.explicitItems = [material_path]
    apply_binding_schema(prim_spec)


def apply_binding_schema(prim_spec: Any) -> None:
    """Make MaterialBindingAPI the only applied schema of a prim spec."""
    prim_spec.SetInfo("apiSchemas", Sdf.TokenListOp.Create(prependedItems=["MaterialBindingAPI"]))


def has_time_samples(attribute_spec: Any) -> bool:
    """Return whether an attribute spec is animated."""
    return any(key in ("timeSamples", "spline") for key in attribute_spec.ListInfoKeys())


def compute_property_digest(property_spec: Any) -> bytes:
    """Return a hash of the name, metadata and values of a property spec."""
    digest = hashlib.sha1(property_spec.name.encode())
    for key in sorted(property_spec.ListInfoKeys()):
        value = property_spec.GetInfo(key)
        is_numeric_array = hasattr(value, "FromNumpy") and len(value)
        digest.update(key.encode())
        digest.update(np.asarray(value).tobytes() if is_numeric_array else str(value).encode())
    if isinstance(property_spec, Sdf.RelationshipSpec):
        digest.update(str(property_spec.targetPathList).encode())
    return digest.digest()
