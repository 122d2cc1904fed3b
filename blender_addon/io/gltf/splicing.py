"""Replacement of the meshes of source nodes by the instances that were found in them."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from progrip_core.geometry.arrays import FloatArray
from progrip_core.geometry.transforms import make_affine

from ..result_instances import ResultInstance
from .accessors import has_triangles
from .config import GltfConfig
from .document import GltfDocument, JsonObject, compute_json_key, get_extension
from .nodes import add_node
from .proxy import ProxyDocument, ProxyMesh
from .pruning import INSTANCING_EXTENSION
from .sharing import share_equal_geometry

NodeInstances = dict[int, list[ResultInstance]]  # by source node index
PrimitiveWriter = Callable[[list[ResultInstance]], dict[ResultInstance, list[JsonObject]]]


class MeshSplicer:
    """Edits the nodes of a document. A source node keeps its index and all properties except `mesh` and `children`."""

    def __init__(self, document: GltfDocument, proxy: ProxyDocument, shares_uvs: bool, config: GltfConfig) -> None:
        """Edit `document`, the source of `proxy`. `shares_uvs` tells whether instances may have another one's UVs."""
        self._document = document
        self._proxy = proxy
        self._shares_uvs = shares_uvs
        self._config = config
        self._nodes = document.root["nodes"]
        self._mesh_indices: dict[str, int] = {}  # by the JSON of a mesh without its name

    def replace_meshes(self, node_instances: NodeInstances, write_primitives: PrimitiveWriter) -> None:
        """Put the instances into their nodes, and into the other nodes that use the same meshes."""
        node_instances = {index: node_instances[index] for index in sorted(node_instances) if self._is_plain(index)}
        rewritten = self._find_rewritten_nodes(node_instances)
        intact_meshes = {self._nodes[index]["mesh"] for index in node_instances.keys() - rewritten.keys()}
        primitives = write_primitives([instance for instances in rewritten.values() for instance in instances])
        # Hidden nodes and those of other scenes follow, so that the source mesh is not stored as well.
        mesh_instances = {self._nodes[index]["mesh"]: instances for index, instances in reversed(rewritten.items())}
        for node_index, node in enumerate(list(self._nodes)):
            if node_index in rewritten:
                self._replace_mesh(node, rewritten[node_index], primitives)
            elif node_index not in node_instances and node.get("mesh") in mesh_instances and self._is_plain(node_index):
                self._replace_mesh(node, mesh_instances[node["mesh"]], primitives)
        self._merge_intact_meshes(sorted(intact_meshes))

    def _is_plain(self, node_index: int) -> bool:
        node = self._nodes[node_index]
        return "skin" not in node and get_extension(node, INSTANCING_EXTENSION) is None

    def _find_rewritten_nodes(self, node_instances: NodeInstances) -> NodeInstances:
        """Omit the nodes of each part that consists of whole, equal source meshes, whose data can stay as it is."""
        part_meshes: dict[int, set[ProxyMesh]] = {}
        rewritten_parts = set()
        for node_index, instances in node_instances.items():
            mesh_index = self._nodes[node_index]["mesh"]
            for instance in instances:
                part_meshes.setdefault(instance.part_index, set()).add(self._proxy.meshes[mesh_index])
                if len(instances) > 1 or instance.is_implicit or not self._is_identity(instance.pose, mesh_index):
                    rewritten_parts.add(instance.part_index)
        for part_index, meshes in part_meshes.items():
            if len(meshes) > 1 and part_index not in rewritten_parts:
                keys = {mesh.compute_geometry_key() for mesh in meshes}
                if self._shares_uvs or len(keys) > 1:
                    rewritten_parts.add(part_index)
        return {
            index: instances
            for index, instances in node_instances.items()
            if instances[0].part_index in rewritten_parts
        }

    def _is_identity(self, pose: FloatArray, mesh_index: int) -> bool:
        size = np.ptp(self._proxy.meshes[mesh_index].bounds, axis=0).max()
        tolerances = self._config.identity_pose_tolerance * np.array([1, 1, 1, size])
        return bool((np.abs(pose - np.eye(4)) <= tolerances).all())

    def _replace_mesh(
        self, node: JsonObject, instances: list[ResultInstance], primitives: dict[ResultInstance, list[JsonObject]]
    ) -> None:
        source_index = node.pop("mesh")
        source_mesh = self._document.root["meshes"][source_index]
        to_source = make_affine(np.eye(3), self._proxy.meshes[source_index].origin)

        def add_part_mesh(instance: ResultInstance) -> int:
            name = source_mesh.get("name") if len(instances) == 1 else None
            return self._add_mesh(
                source_mesh | {"name": name or instance.obj.data.name, "primitives": primitives[instance]}
            )

        if lines_and_points := [primitive for primitive in source_mesh["primitives"] if not has_triangles(primitive)]:
            node["mesh"] = self._add_mesh(source_mesh | {"primitives": lines_and_points})
        elif len(instances) == 1 and self._is_identity(to_source @ instances[0].pose, source_index):
            node["mesh"] = add_part_mesh(instances[0])
            return
        children = node.setdefault("children", [])
        assembly_members: dict[Any, list[int]] = {}
        for instance in instances:
            child = {"name": instance.name, "mesh": add_part_mesh(instance)}
            if instance.assembly_pose is None:
                children.append(add_node(self._document, child, to_source @ instance.pose))
                continue
            if instance.assembly not in assembly_members:
                assembly_members[instance.assembly] = []
                group = {"name": instance.assembly.name, "children": assembly_members[instance.assembly]}
                children.append(add_node(self._document, group, to_source @ instance.assembly_pose))
            local_pose = np.linalg.solve(instance.assembly_pose, instance.pose)
            assembly_members[instance.assembly].append(add_node(self._document, child, local_pose))

    def _add_mesh(self, mesh: JsonObject) -> int:
        key = compute_json_key(mesh | {"name": None})
        if key not in self._mesh_indices:
            self._mesh_indices[key] = self._document.add_element("meshes", copy.deepcopy(mesh))
        return self._mesh_indices[key]

    def _merge_intact_meshes(self, mesh_indices: list[int]) -> None:
        """Share the accessors of equal geometry, and use one mesh for those that then differ only in name."""
        meshes = [self._document.root["meshes"][mesh_index] for mesh_index in mesh_indices]
        share_equal_geometry(self._document, meshes, self._config.sharing)
        replacements = {
            mesh_index: self._mesh_indices.setdefault(compute_json_key(mesh | {"name": None}), mesh_index)
            for mesh_index, mesh in zip(mesh_indices, meshes, strict=True)
        }
        for node in self._nodes:
            if node.get("mesh") in replacements:
                node["mesh"] = replacements[node["mesh"]]
