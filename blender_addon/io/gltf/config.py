"""Thresholds for editing a glTF document."""

from dataclasses import dataclass

from .sharing import DEFAULT_CONFIG as DEFAULT_SHARING_CONFIG
from .sharing import SharingConfig


@dataclass(frozen=True)
class GltfConfig:
    """Thresholds for replacing the meshes of a glTF document."""

    # In sizes of a mesh or scene. Further from its origin, float32 would round it by more than 0.001% in Blender.
    max_origin_distance: float = 100
    # A pose this close to the identity, with translations relative to the mesh size, needs no node of its own.
    identity_pose_tolerance: float = 1e-9
    sharing: SharingConfig = DEFAULT_SHARING_CONFIG


DEFAULT_CONFIG = GltfConfig()
