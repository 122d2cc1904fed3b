"""Storage of equal geometry once, for meshes that differ in their materials or primvars.

The descendants of a USD instance cannot be overridden. Each appearance therefore has a mesh prim of its own, which
references the common arrays and authors only what differs.
"""

from collections.abc import Iterable
from typing import Any

from .openusd import Sdf
from .specs import (
    TOPOLOGY_ATTRIBUTES,
    NameAllocator,
    compute_property_digest,
    copy_property,
    define_prim,
    has_time_samples,
    walk_prim_specs,
)

GEOMETRY_CLASS_NAME = "ProGRIP_Geometry"


def share_layer_geometry(layer: Any) -> None:
    """Store each distinct geometry of a layer once."""
    mesh_specs = [spec for spec in walk_prim_specs(layer.pseudoRoot) if spec.typeName == "Mesh"]
    with Sdf.ChangeBlock():  # A stage that uses the layer is recomposed once.
        share_geometry(mesh_specs, layer, NameAllocator(layer.rootPrims.keys()).allocate_name(GEOMETRY_CLASS_NAME))


def share_geometry(mesh_specs: Iterable[Any], library: Any, class_name: str) -> None:
    """Move the arrays that meshes of equal geometry have in common to a prim that all of them reference.

    Args:
        mesh_specs: Prim specs of type Mesh, in any layers.
        library: The layer that receives the common arrays.
        class_name: An unused name for their root prim, which is created only if some geometry is shared.
    """
    groups: dict[tuple[bytes, ...], list[tuple[Any, dict[str, bytes]]]] = {}
    for spec in mesh_specs:
        digests = _compute_array_digests(spec)
        if all(name in digests for name in TOPOLOGY_ATTRIBUTES):
            groups.setdefault(tuple(digests[name] for name in TOPOLOGY_ATTRIBUTES), []).append((spec, digests))
    shared_groups = [group for group in groups.values() if len(group) > 1]
    if not shared_groups:
        return
    root = Sdf.PrimSpec(library, class_name, Sdf.SpecifierClass)
    names = NameAllocator()
    for group in shared_groups:
        first_spec, first_digests = group[0]
        common_names = [
            name for name, digest in first_digests.items() if all(digests.get(name) == digest for _, digests in group)
        ]
        geometry = define_prim(root, names.allocate_name(first_spec.name), "Mesh")
        for name in common_names:
            copy_property(first_spec.attributes[name], geometry)
        for spec, _ in group:
            for name in common_names:
                spec.RemoveProperty(spec.attributes[name])
            asset_path = "" if spec.layer == library else library.identifier
            spec.referenceList.Prepend(Sdf.Reference(asset_path, geometry.path))


def _compute_array_digests(mesh_spec: Any) -> dict[str, bytes]:
    """Return the digest of each static array attribute by name. xformOpOrder belongs to the occurrence."""
    return {
        attribute.name: compute_property_digest(attribute)
        for attribute in mesh_spec.attributes
        if attribute.typeName.isArray and attribute.name != "xformOpOrder" and not has_time_samples(attribute)
    }
