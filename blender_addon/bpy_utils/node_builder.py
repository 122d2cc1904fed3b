"""Construction of Geometry Nodes groups, and traversal of node trees."""

from collections.abc import Iterator
from typing import Any

import bpy
from bpy.types import NodeSocket, NodeTree

NODE_SPACING = (180, -120)  # In node editor units.
NODE_ROW_COUNT = 3


class NodeTreeBuilder:
    """Builds the node group of a modifier."""

    def __init__(self, name: str, inputs: dict[str, str]) -> None:
        """Create a group with a geometry input, and further `inputs` given as socket types by name."""
        groups: Any = bpy.data.node_groups
        self.tree = groups.new(name, "GeometryNodeTree")
        self.tree.is_modifier = True
        for label, socket_type in ({"Geometry": "NodeSocketGeometry"} | inputs).items():
            self.tree.interface.new_socket(label, in_out="INPUT", socket_type=socket_type)
        self.tree.interface.new_socket("Geometry", in_out="OUTPUT", socket_type="NodeSocketGeometry")
        self.inputs = self.add_node("NodeGroupInput", {})

    def add_node(self, node_type: str, inputs: dict[Any, Any], **settings: Any) -> Any:
        """Add a node and return its outputs. `inputs` maps socket names or indices to constants or output sockets."""
        node = self.tree.nodes.new(node_type)
        node_count = len(self.tree.nodes)
        node.location = NODE_SPACING[0] * node_count, NODE_SPACING[1] * (node_count % NODE_ROW_COUNT)
        for name, value in settings.items():
            setattr(node, name, value)
        for socket, value in inputs.items():
            if isinstance(value, NodeSocket):
                self.tree.links.new(value, node.inputs[socket])
            else:
                node.inputs[socket].default_value = value
        return node.outputs

    def connect_output(self, geometry: NodeSocket) -> NodeTree:
        """Connect a socket to the group's output and return the finished group."""
        self.add_node("NodeGroupOutput", {0: geometry})
        return self.tree


def iterate_nodes(tree: Any) -> Iterator[Any]:
    """Yield the unmuted nodes of a tree and of the groups in it, visiting each group once."""
    trees = [tree]
    for current in trees:
        for node in current.nodes:
            if node.mute:
                continue
            yield node
            if (group := getattr(node, "node_tree", None)) and group not in trees:
                trees.append(group)
