"""The inputs that a material takes from the object that it is on, which splitting the object can change."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..bpy_utils.compat import uses_shader_nodes
from ..bpy_utils.node_builder import iterate_nodes

RANDOM_INPUT = "Object Info's Random"
# By node type and output: inputs that depend on the object's origin, axes, name or vertex order.
OBJECT_DEPENDENT_OUTPUTS = {
    ("OBJECT_INFO", "Random"): RANDOM_INPUT,
    ("OBJECT_INFO", "Location"): "Object Info's Location",
    ("NEW_GEOMETRY", "Random Per Island"): "Random Per Island",
    ("NEW_GEOMETRY", "Tangent"): "a radial tangent",
    ("TEX_COORD", "Normal"): "the normal in object space",
}
# By node type: the setting and its values that have the same effect, or make rays hit only the same object.
OBJECT_DEPENDENT_SETTINGS = {
    "VECT_TRANSFORM": (("convert_from", "OBJECT"), ("convert_to", "OBJECT")),
    "NORMAL_MAP": (("space", "OBJECT"), ("space", "BLENDER_OBJECT")),
    "VECTOR_DISPLACEMENT": (("space", "OBJECT"),),
    "TANGENT": (("direction_type", "RADIAL"),),
    "TEX_IMAGE": (("projection", "BOX"),),
    "AMBIENT_OCCLUSION": (("only_local", True),),
    "MATERIAL_RAYCAST": (("only_local", True),),
    "BEVEL": (("type", "BEVEL"),),  # With any settings.
}


@dataclass(frozen=True)
class ObjectInputs:
    """What one material reads from its object."""

    fixed_inputs: tuple[str, ...] = ()  # Descriptions of the inputs that a part cannot reproduce.
    property_paths: tuple[str, ...] = ()  # Read by Attribute nodes of type Object or Instancer.
    reads_scale: bool = False  # Whether it displaces by a length in object space.


def find_object_inputs(material: Any) -> ObjectInputs:
    """Return the inputs that the linked nodes of a material, which may be None, read from the object."""
    if not (material and uses_shader_nodes(material)):
        return ObjectInputs()
    nodes = [node for node in iterate_nodes(material.node_tree) if any(output.is_linked for output in node.outputs)]
    return ObjectInputs(
        tuple(description for node in nodes for description in _describe_fixed_inputs(node)),
        tuple(
            node.attribute_name
            for node in nodes
            if node.type == "ATTRIBUTE" and node.attribute_type in ("OBJECT", "INSTANCER")
        ),
        any(node.type in ("DISPLACEMENT", "VECTOR_DISPLACEMENT") and node.space != "WORLD" for node in nodes),
    )


def _describe_fixed_inputs(node: Any) -> Iterator[str]:
    for output in node.outputs:
        if output.is_linked and (description := OBJECT_DEPENDENT_OUTPUTS.get((node.type, output.identifier))):
            yield description
    if any(getattr(node, name) == value for name, value in OBJECT_DEPENDENT_SETTINGS.get(node.type, ())):
        yield f'the object\'s axes or extent in the node "{node.name}"'
