"""Finding and retargeting the pointers from one datablock to another.

`ID.user_remap` scans the whole file on each call, cannot exclude a user, and does not tell what a pointer is for. So
`BlendData.user_map` finds the users, and a traversal of their RNA finds each pointer.
"""

from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import bpy
from bpy.types import (
    ID,
    Bone,
    BoneCollection,
    Node,
    NodesModifier,
    Object,
    PoseBone,
    PropertyGroup,
    Scene,
    Screen,
    TimelineMarker,
    ViewLayer,
    WindowManager,
    WorkSpace,
)

from .compat import get_strip_type, is_deprecated_property
from .custom_properties import RECORD_PROPERTY

# Editor state and back pointers.
IGNORED_PROPERTIES = frozenset(
    ("rna_type", "original", "active", "depsgraph", "tool_settings", "preview", "links", "internal_links")
)
# A scene is a user of all its objects, so every call traverses it. Its other settings cannot point at an object.
SCENE_PROPERTIES = frozenset(
    ("animation_data", "camera", "timeline_markers", "node_tree", "sequence_editor", "render", "view_layers")
)
# The types whose `matrix_inverse` Blender resets when their object is assigned.
INVERSE_MATRIX_TYPES = ("HookModifier", "GreasePencilHookModifier", "HookGpencilModifier", "GPencilLayer")
# Elements of arrays that can be large and hold no pointer to a datablock.
IGNORED_ELEMENT_TYPES = frozenset(
    (
        *("Attribute", "MeshVertex", "MeshEdge", "MeshLoop", "MeshPolygon", "MeshLoopTriangle", "MeshNormalValue"),
        *("MeshUVLoopLayer", "MeshLoopColorLayer", "MeshSkinVertexLayer", "ReadOnlyInteger", "ShapeKey", "Spline"),
        *("CurvePoint", "CurveSlice", "FloatVectorValueReadOnly", "IntAttributeValue", "FloatVectorAttributeValue"),
        *("LatticePoint", "Point", "GreasePencilFrame", "GPencilFrame", "Particle", "ChildParticle"),
        *("Keyframe", "FCurveSample", "MotionPathVert", "CollectionObject"),
    )
)
CUSTOM_PROPERTY_OWNER_TYPES = (
    ID,
    Bone,
    BoneCollection,
    PoseBone,
    Node,
    NodesModifier,
    TimelineMarker,
    ViewLayer,
    get_strip_type(),
)
USER_INTERFACE_TYPES = (Screen, WindowManager, WorkSpace)


class Reference(NamedTuple):
    """A writable pointer to a datablock."""

    owner: Any  # The RNA struct that has the pointer, such as a constraint.
    name: str  # Of the RNA property or the custom property.
    target: Any
    property_group: Any = None  # The container of a custom property; None for an RNA property.

    def set_target(self, target: ID) -> None:
        """Point at another datablock."""
        if self.property_group is not None:
            self.property_group[self.name] = target
        elif self.owner.bl_rna.identifier in INVERSE_MATRIX_TYPES:
            inverse_matrix = self.owner.matrix_inverse.copy()
            setattr(self.owner, self.name, target)
            self.owner.matrix_inverse = inverse_matrix
        elif self.owner.bl_rna.identifier == "GreasePencilLayer":
            _set_layer_parent(self.owner, target)
        else:
            setattr(self.owner, self.name, target)


class _PointerProperty(NamedTuple):
    name: str
    is_collection: bool
    is_writable: bool
    is_registered: bool  # Defined by an add-on.


class ReferenceScanner:
    """Traverses RNA structs. It caches their types, which change when an add-on or a node group's interface does."""

    def __init__(self) -> None:
        """Start with an empty cache."""
        self._properties_by_type: dict[int, list[_PointerProperty]] = {}

    def iterate_references(self, root: Any) -> Iterator[Reference]:
        """Yield the pointers in a struct and in the structs that it owns, including embedded node trees."""
        stack = [root]
        visited = set()
        while stack:
            struct = stack.pop()
            if (key := (struct.as_pointer(), struct.bl_rna.identifier)) in visited:
                continue
            visited.add(key)
            if isinstance(struct, CUSTOM_PROPERTY_OWNER_TYPES):
                with suppress(TypeError):  # Which of these types have custom properties depends on the version.
                    yield from _iterate_custom_references(struct, struct)
            for name, is_collection, is_writable, is_registered in self._get_properties(struct):
                if is_registered and _is_unset_group(struct, name):
                    continue
                value = getattr(struct, name, None)
                if is_collection:
                    stack.extend(element for element in value or () if _is_owned(element, struct))
                elif isinstance(value, ID) and not value.is_embedded_data:
                    if is_writable:
                        yield Reference(struct, name, value)
                elif _is_owned(value, struct):
                    stack.append(value)

    def _get_properties(self, struct: Any) -> list[_PointerProperty]:
        if (key := struct.bl_rna.as_pointer()) not in self._properties_by_type:
            self._properties_by_type[key] = [
                _PointerProperty(field.identifier, field.type == "COLLECTION", not field.is_readonly, field.is_runtime)
                for field in struct.bl_rna.properties
                if _may_hold_reference(field) and _is_traversed(struct, field)
            ]
        return self._properties_by_type[key]


def find_references(targets: Iterable[ID], excluded_users: Container[ID] = ()) -> list[Reference]:
    """Return the pointers to any of the targets, except an object's parent, data and collections."""
    target_set = set(targets)
    users = {user for users in bpy.data.user_map(subset=list(target_set)).values() for user in users}
    scanner = ReferenceScanner()
    return [
        reference
        for user in sorted(users, key=lambda user: user.session_uid)
        if user not in excluded_users and not isinstance(user, USER_INTERFACE_TYPES)
        for reference in scanner.iterate_references(user)
        if reference.target in target_set and not (reference.name == "data" and reference.owner == user)
    ]


def retarget_references(replacements: Mapping[Any, Any], excluded_users: Container[ID] = ()) -> None:
    """Point every reference to a key of `replacements` at its value."""
    for reference in find_references(replacements, excluded_users):
        reference.set_target(replacements[reference.target])
        reference.owner.id_data.update_tag()


def _set_layer_parent(layer: Any, parent: Any) -> None:
    """Keep a Grease Pencil layer's read-only parent inverse, which Blender derives from the new parent's pose."""
    scene: Any = bpy.data.scenes.new("ProGRIP layer parent")
    placeholder = bpy.data.objects.new(scene.name, None)
    scene.collection.objects.link(placeholder)
    # Unlike the object's own transform, its parent inverse can hold a shear.
    placeholder.parent = bpy.data.objects.new(scene.name, None)
    placeholder.matrix_parent_inverse = layer.matrix_parent_inverse.inverted_safe()
    scene.view_layers[0].update()
    layer.parent = placeholder
    bpy.data.scenes.remove(scene)
    bpy.data.objects.remove(placeholder.parent)
    placeholder.user_remap(parent)
    bpy.data.objects.remove(placeholder)


def _may_hold_reference(field: Any) -> bool:
    field_type = field.type
    if field_type not in ("POINTER", "COLLECTION") or is_deprecated_property(field):  # Reading the latter would warn.
        return False
    if field_type == "POINTER":
        return True
    element_type = field.fixed_type
    if element_type is None or element_type.identifier in IGNORED_ELEMENT_TYPES:
        return False
    while element_type.base:
        element_type = element_type.base
    return element_type.identifier != "ID"


def _is_traversed(struct: Any, field: Any) -> bool:
    if field.is_runtime:
        return field.identifier not in IGNORED_PROPERTIES
    if isinstance(struct, (Scene, ViewLayer)):
        return isinstance(struct, Scene) and field.identifier in SCENE_PROPERTIES
    if field.identifier == "parent":  # An object's own parent is replaced together with its parent inverse.
        return field.fixed_type.identifier == "Object" and not isinstance(struct, Object)
    return field.identifier not in IGNORED_PROPERTIES


def _is_unset_group(struct: Any, name: str) -> bool:
    """Return whether an add-on's property group has no data yet, which reading it would create."""
    return isinstance(struct, (ID, PropertyGroup, ViewLayer)) and not struct.is_property_set(name)


def _is_owned(value: Any, owner: Any) -> bool:
    if isinstance(value, ID):
        return value.is_embedded_data
    return value is not None and value.id_data == owner.id_data


def _iterate_custom_references(owner: Any, group: Any) -> Iterator[Reference]:
    for name, value in group.items():
        if isinstance(value, ID):
            yield Reference(owner, name, value, group)
        elif name != RECORD_PROPERTY:
            for element in value if isinstance(value, list) else [value]:
                if hasattr(element, "to_dict"):
                    yield from _iterate_custom_references(owner, element)
