"""Changing object parents while preserving world transforms."""

from typing import Any

import bpy
from bpy.types import Object

from .compat import get_parent_bone_factor

FOLLOWER_CONSTRAINT_NAME = "ProGRIP parent"
FollowerMap = dict[tuple[Object, str, float], Object]  # By parent, bone name and position along the bone.


def replace_parent(child: Object, parent: Object | None, bone: str = "") -> None:
    """Replace the parent with one that has the same world transform."""
    inverse = child.matrix_parent_inverse.copy()
    child.parent = parent
    child.parent_type = "BONE" if bone else "OBJECT"
    child.parent_bone = bone
    child.matrix_parent_inverse = inverse


def transfer_child(child: Object, parent: Object) -> None:
    """Replace the parent with one that has the same world transform and, for a vertex parent, the same mesh."""
    parent_type = child.parent_type
    inverse = child.matrix_parent_inverse.copy()
    child.parent = parent
    child.parent_type = parent_type
    child.matrix_parent_inverse = inverse


def detach_from_parent(child: Any, followers: FollowerMap) -> None:
    """Reparent to a follower: an empty outside the scene that copies the parent's transform.

    The glTF exporter writes every child of an exported object, even one outside the scene. A new follower is added to
    `followers` for reuse.
    """
    parent = child.parent
    bone = child.parent_bone if child.parent_type == "BONE" else ""
    bone_factor = get_parent_bone_factor(child)
    if (key := (parent, bone, bone_factor)) not in followers:
        followers[key] = bpy.data.objects.new(f"{parent.name} follower", None)
        constraint: Any = followers[key].constraints.new("COPY_TRANSFORMS")
        constraint.name = FOLLOWER_CONSTRAINT_NAME
        constraint.target = parent
        constraint.subtarget = bone
        constraint.head_tail = bone_factor
    replace_parent(child, followers[key])


def reattach_to_parent(child: Any) -> None:
    """Reverse `detach_from_parent`. The follower is not deleted."""
    if child.parent and (constraint := child.parent.constraints.get(FOLLOWER_CONSTRAINT_NAME)):
        replace_parent(child, constraint.target, constraint.subtarget)


def group_children_by_parent() -> dict[Object, list[Object]]:
    """Return the children of every object in one pass. `Object.children` scans the whole file on each call."""
    children: dict[Object, list[Object]] = {}
    for obj in bpy.data.objects:
        if obj.parent:
            children.setdefault(obj.parent, []).append(obj)
    return children
