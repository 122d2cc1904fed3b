"""The patterns of a result in the .blend file. The keys are a file format.

The collection's record lists the patterns in world space, and each object's record has its index in each of its
patterns. No record points at an object, so that the user can delete and duplicate members freely.
"""

from dataclasses import dataclass

import numpy as np
from bpy.types import Collection, Object

from progrip_core.geometry.arrays import FloatArray
from progrip_core.program import Pattern

from . import schema


@dataclass(frozen=True, eq=False)
class Membership:
    """The position of an object in nested patterns."""

    indices: dict[int, int]  # Its index in each pattern, by pattern index, outermost first.
    world_matrix: FloatArray  # (4, 4) when the patterns were stored, which reveals later moves.


def read_patterns(result: Collection) -> dict[int, Pattern]:
    """Return the patterns by index. A result of version 0.1.0 has none."""
    return {
        int(key): Pattern(
            entry["kind"], entry["count"], np.array(entry["axis"]), np.array(entry["origin"]), entry["spacing"]
        )
        for key, entry in schema.get_result_record(result).get("patterns", {}).items()
    }


def write_patterns(result: Collection, patterns: dict[int, Pattern]) -> None:
    """Replace all patterns."""
    schema.get_result_record(result)["patterns"] = {
        str(index): {
            "kind": pattern.kind,
            "count": pattern.count,
            "axis": pattern.axis.tolist(),
            "origin": pattern.origin.tolist(),
            "spacing": float(pattern.spacing),
        }
        for index, pattern in patterns.items()
    }


def read_memberships(result: Collection) -> dict[Object, Membership]:
    """Return the membership of each object that is in a pattern."""
    return {
        obj: Membership(
            dict(zip(stored["patterns"], stored["indices"], strict=True)), np.array(stored["matrix"]).reshape(4, 4)
        )
        for obj in schema.get_result_objects(result)
        if (stored := obj.get(schema.PROPERTY_NAME, {}).get(schema.MEMBERSHIP_KEY))
    }


def write_membership(obj: Object, membership: Membership | None) -> None:
    """Store the object's membership, or remove it."""
    if not schema.has_record(obj):
        obj[schema.PROPERTY_NAME] = {}
    if membership is None:
        obj[schema.PROPERTY_NAME].pop(schema.MEMBERSHIP_KEY, None)
        return
    obj[schema.PROPERTY_NAME][schema.MEMBERSHIP_KEY] = {
        "patterns": list(membership.indices),
        "indices": list(membership.indices.values()),
        "matrix": membership.world_matrix.ravel().tolist(),
    }
