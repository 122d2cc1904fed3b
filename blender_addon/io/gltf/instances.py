"""The instances of a result in Blender, in the coordinates of the glTF meshes that they replace."""

from dataclasses import replace

from bpy.types import Collection

from ..result_instances import ResultInstance, collect_instances
from .nodes import convert_matrix_to_gltf
from .proxy import NODE_PROPERTY


def collect_node_instances(result: Collection) -> dict[int, list[ResultInstance]]:
    """Return the instances by the index of their source node, with poses in glTF's axes."""
    instances = collect_instances(result, NODE_PROPERTY)
    return {index: list(map(_convert_poses, node_instances)) for index, node_instances in instances.items()}


def _convert_poses(instance: ResultInstance) -> ResultInstance:
    return replace(
        instance,
        pose=convert_matrix_to_gltf(instance.pose),
        sampled_pose=convert_matrix_to_gltf(instance.sampled_pose),
        assembly_pose=None if instance.assembly_pose is None else convert_matrix_to_gltf(instance.assembly_pose),
    )
