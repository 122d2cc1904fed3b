"""Detection of animation, and the range of frames that it covers."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import bpy

from ..bpy_utils.compat import get_action_fcurves
from ..extraction.validation import TIME_DEPENDENT_MODIFIERS


def get_animation_data(objects: Iterable[Any]) -> list[Any]:
    """Return the `AnimData` of the objects, of their data and of their shape keys."""
    datablocks = {block for obj in objects for block in (obj, obj.data, getattr(obj.data, "shape_keys", None))}
    return [data for block in datablocks if (data := getattr(block, "animation_data", None))]


def is_animated(objects: list[Any]) -> bool:
    """Return whether any of the objects may change with the frame."""
    modifier_types = {modifier.type for obj in objects for modifier in obj.modifiers}
    return bool(get_animation_data(objects)) or not modifier_types.isdisjoint(TIME_DEPENDENT_MODIFIERS)


def compute_frame_range(objects: Iterable[Any]) -> tuple[int, int] | None:
    """Return the first and last frame of the objects' active actions and NLA strips, or None if they have none."""
    frames = [frame for data in get_animation_data(objects) for frame in _get_end_frames(data)]
    return (math.floor(round(min(frames), 2)), math.ceil(round(max(frames), 2))) if frames else None


def get_actions(animation_data: Any) -> list[Any]:
    """Return the active action and those of all NLA strips."""
    users = [animation_data, *(strip for track in animation_data.nla_tracks for strip in track.strips)]
    return [user.action for user in users if user.action]


def has_inactive_actions(objects: Iterable[Any]) -> bool:
    """Return whether any clip is an alternative to the animation that the scene plays."""
    animation_data = get_animation_data(objects)
    strips = (strip for data in animation_data for track in data.nla_tracks if not track.mute for strip in track.strips)
    active_actions = {user.action for user in (*animation_data, *strips)}
    stashed_actions = {action for data in animation_data for action in get_actions(data)}
    return any(action not in active_actions for action in stashed_actions | get_unassigned_actions())


def has_simultaneous_actions(objects: list[Any]) -> bool:
    """Return whether several actions make up the scene's only animation."""
    animation_data = get_animation_data(objects)
    has_strips = any(track.strips and not track.mute for data in animation_data for track in data.nla_tracks)
    action_count = len({data.action for data in animation_data if data.action})
    return action_count > 1 and not has_strips and not has_inactive_actions(objects)


def get_unassigned_actions() -> set[Any]:
    """Return the actions that no datablock uses, such as the other takes of an FBX file."""
    return {action for action in bpy.data.actions if action.users == action.use_fake_user}


def get_active_data_paths(datablock: Any) -> list[str]:
    """Return the paths of the properties that the datablock's active action animates."""
    data = getattr(datablock, "animation_data", None)
    return [curve.data_path for curve in get_action_fcurves(data)] if data and data.action else []


def _get_end_frames(animation_data: Any) -> Iterator[float]:
    if animation_data.action:
        yield from animation_data.action.frame_range
    for track in animation_data.nla_tracks:
        for strip in () if track.mute else track.strips:
            yield from (strip.frame_start, strip.frame_end)
