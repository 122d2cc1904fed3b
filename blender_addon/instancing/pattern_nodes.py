"""A Geometry Nodes modifier that instances objects along nested patterns. It needs no add-on."""

import math
from collections import Counter
from typing import Any

import numpy as np
from bpy.types import NodeSocket, Object

from progrip_core.geometry.arrays import FloatArray
from progrip_core.patterns.editing import MAX_COUNT
from progrip_core.program import Pattern

from ..bpy_utils.modifiers import set_modifier_input
from ..bpy_utils.node_builder import NodeTreeBuilder
from ..storage.schema import PATTERN_GROUP_PROPERTY

PATTERN_MODIFIER_NAME = "ProGRIP Pattern"


def add_pattern_modifier(host: Object, patterns: dict[int, Pattern], prototypes: dict[Object, tuple[int, ...]]) -> None:
    """Make `host` generate all instances of the prototypes, except for the prototypes themselves.

    Args:
        host: A mesh object without geometry.
        patterns: The patterns by index, in the coordinates of `host`.
        prototypes: The object at index 0 of each nesting, with the indices of its patterns, outermost first.
    """
    graph = _PatternGraph()
    numbers = Counter[str]()
    for index, pattern in patterns.items():
        numbers[pattern.kind] += 1
        prefix = f"{pattern.kind.title()} {numbers[pattern.kind]} " if len(patterns) > 1 else ""
        graph.add_pattern_inputs(index, pattern, prefix)
    instances = [graph.add_instances(obj, nesting) for obj, nesting in prototypes.items()]
    joined = graph.builder.add_node("GeometryNodeJoinGeometry", {})[0]
    for geometry in instances:
        graph.builder.tree.links.new(geometry, joined.node.inputs[0])

    modifier: Any = host.modifiers.new(PATTERN_MODIFIER_NAME, "NODES")
    modifier.node_group = graph.builder.connect_output(joined)
    for name, value in graph.input_values.items():
        set_modifier_input(modifier, name, value)


def has_pattern_modifier(obj: Object) -> bool:
    """Return whether the object generates a procedural pattern."""
    return PATTERN_MODIFIER_NAME in obj.modifiers


def read_generated_matrices(context: Any, hosts: list[Object]) -> dict[Any, list[FloatArray]]:
    """Return the world matrices (4, 4) of the instances that `hosts` generate, by the instanced object."""
    matrices: dict[Any, list[FloatArray]] = {}
    for instance in context.evaluated_depsgraph_get().object_instances if hosts else ():
        if instance.is_instance and instance.parent.original in hosts and instance.object.original not in hosts:
            matrices.setdefault(instance.object.original, []).append(np.array(instance.matrix_world, np.float64))
    return matrices


class _PatternGraph:
    """The node group under construction."""

    def __init__(self) -> None:
        self.builder = NodeTreeBuilder(PATTERN_MODIFIER_NAME, {})
        self.builder.tree[PATTERN_GROUP_PROPERTY] = 1
        self.input_values: dict[str, Any] = {}
        self._prototype_count = 0
        self._parameters: dict[int, dict[str, Any]] = {}  # The kind and the sockets of each pattern.

    def add_pattern_inputs(self, index: int, pattern: Pattern, prefix: str) -> None:
        parameters: dict[str, Any] = {"kind": pattern.kind, "count": pattern.count}
        if pattern.kind != "mirror":
            count = self._add_input(f"{prefix}Count", "Int", pattern.count, min_value=1, max_value=MAX_COUNT)
            name, subtype = ("Spacing", "DISTANCE") if pattern.kind == "row" else ("Angle", "ANGLE")
            spacing = self._add_input(prefix + name, "Float", pattern.spacing, subtype=subtype)
            description = f"Spread the copies over the span of {pattern.count} at that {name.lower()}"
            keeps_span = self._add_input(f"{prefix}Keep Span", "Bool", True, description=description)
            end_count = 0 if pattern.is_closed else 1
            gap_count = self._add_math("SUBTRACT", count, end_count)
            span_ratio = self._add_math("DIVIDE", pattern.count - end_count, gap_count)
            switch_inputs = {"Switch": keeps_span, "False": 1.0, "True": span_ratio}
            factor = self.builder.add_node("GeometryNodeSwitch", switch_inputs, input_type="FLOAT")[0]
            parameters |= {"count": count, "spacing": self._add_math("MULTIPLY", spacing, factor)}
        axis = self._add_input(f"{prefix}Axis", "Vector", pattern.axis.tolist())
        parameters["axis"] = self._add_vector_math("NORMALIZE", {0: axis})
        if pattern.kind != "row":
            center = pattern.origin.tolist()
            parameters["origin"] = self._add_input(f"{prefix}Center", "Vector", center, subtype="TRANSLATION")
        self._parameters[index] = parameters

    def add_instances(self, prototype: Object, nesting: tuple[int, ...]) -> NodeSocket:
        """Return the instances of one object. The digits of each one's number, from 1, are its indices."""
        add_node = self.builder.add_node
        number = self._add_math("ADD", add_node("GeometryNodeInputIndex", {})[0], 1)
        total_count: Any = 1
        matrix = add_node("FunctionNodeCombineTransform", {})[0]
        for index in reversed(nesting):
            parameters = self._parameters[index]
            position = self._add_math("MODULO", number, parameters["count"])
            quotient = self._add_math("DIVIDE", self._add_math("SUBTRACT", number, position), parameters["count"])
            number = self._add_math("ROUND", quotient)
            total_count = self._add_math("MULTIPLY", total_count, parameters["count"])
            matrix = self._multiply_matrices(self._add_step_matrix(parameters, position), matrix)

        self._prototype_count += 1
        name = f"Part {self._prototype_count}"
        self.builder.tree.interface.new_socket(name, in_out="INPUT", socket_type="NodeSocketObject")
        self.input_values[name] = prototype
        source_inputs = {"Object": self.builder.inputs[name], "As Instance": True}
        source = add_node("GeometryNodeObjectInfo", source_inputs, transform_space="RELATIVE")["Geometry"]
        points = add_node("GeometryNodePoints", {"Count": self._add_math("SUBTRACT", total_count, 1)})[0]
        instances = add_node("GeometryNodeInstanceOnPoints", {"Points": points, "Instance": source})[0]
        return add_node("GeometryNodeSetInstanceTransform", {"Instances": instances, "Transform": matrix})[0]

    def _add_step_matrix(self, parameters: dict[str, Any], position: NodeSocket) -> NodeSocket:
        """Return `Pattern.compute_matrices` as a field."""
        add_node = self.builder.add_node
        if parameters["kind"] == "row":
            distance = self._add_math("MULTIPLY", position, parameters["spacing"])
            offset = self._add_vector_math("SCALE", {0: parameters["axis"], "Scale": distance})
            return add_node("FunctionNodeCombineTransform", {"Translation": offset})[0]
        # A reflection is a half turn about the normal, and a point inversion.
        is_mirror = parameters["kind"] == "mirror"
        angle = self._add_math("MULTIPLY", position, math.pi if is_mirror else parameters["spacing"])
        rotation = add_node("FunctionNodeAxisAngleToRotation", {"Axis": parameters["axis"], "Angle": angle})[0]
        inputs = {"Translation": parameters["origin"], "Rotation": rotation}
        if is_mirror:
            inputs["Scale"] = self._add_math("MULTIPLY_ADD", position, -2, 1)
        negated_origin = self._add_vector_math("SCALE", {0: parameters["origin"], "Scale": -1.0})
        return self._multiply_matrices(
            add_node("FunctionNodeCombineTransform", inputs)[0],
            add_node("FunctionNodeCombineTransform", {"Translation": negated_origin})[0],
        )

    def _add_input(self, name: str, socket_type: str, value: Any, **settings: Any) -> NodeSocket:
        socket = self.builder.tree.interface.new_socket(name, in_out="INPUT", socket_type=f"NodeSocket{socket_type}")
        for setting, setting_value in (settings | {"default_value": value}).items():
            setattr(socket, setting, setting_value)
        self.input_values[name] = value
        return self.builder.inputs[name]

    def _add_math(self, operation: str, *operands: Any) -> NodeSocket:
        return self.builder.add_node("ShaderNodeMath", dict(enumerate(operands)), operation=operation)[0]

    def _add_vector_math(self, operation: str, inputs: dict[Any, Any]) -> NodeSocket:
        return self.builder.add_node("ShaderNodeVectorMath", inputs, operation=operation)[0]

    def _multiply_matrices(self, first: NodeSocket, second: NodeSocket) -> NodeSocket:
        return self.builder.add_node("FunctionNodeMatrixMultiply", {0: first, 1: second})[0]
