"""Procedural furniture as a box modeler builds it: one quad mesh, extruded, bridged, beveled and subdivided."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import bpy
import numpy as np

from benchmarks.datasets.artist_models import Polygons
from progrip_core.geometry.arrays import FloatArray, IntArray

CATEGORIES = ("table", "chair", "ladder")
FINISHES = ("plain", "beveled", "subdivided", "beveled-subdivided")
BODY = 0  # The component that does not repeat.
EMPTY = -1


@dataclass(frozen=True)
class BoxModel:
    """A connected mesh with Y up, and the components that its modeler added."""

    vertices: FloatArray  # (V, 3)
    polygons: Polygons
    polygon_components: IntArray  # (F,)
    prototypes: IntArray  # (C,) the first component that is congruent to each


class _CellGrid:
    """A rectilinear grid in which each filled cell belongs to a component."""

    def __init__(self, *cell_sizes: list[float]) -> None:
        self.coordinates = [np.cumsum([0, *sizes]) for sizes in cell_sizes]
        self.cells = np.full([len(sizes) for sizes in cell_sizes], EMPTY)
        self.prototypes = [BODY]

    def add_instances(self, *regions: tuple) -> None:
        prototype = len(self.prototypes)
        for region in regions:
            self.cells[region] = len(self.prototypes)
            self.prototypes.append(prototype)

    def extract_surface(self) -> tuple[FloatArray, IntArray, IntArray]:
        """Return the (V, 3) vertices, the (F, 4) outward quads and their (F,) components."""
        cells = np.pad(self.cells, 1, constant_values=EMPTY)
        quads = []
        components = []
        for axis in range(3):
            normal, u, v = np.roll(np.eye(3, dtype=np.int64), -axis, 0)
            steps = np.diff((cells != EMPTY).astype(np.int64), axis=axis)
            for cell in np.argwhere(steps):
                quads.append((cell - u - v + [0 * u, u, u + v, v])[:: -steps[tuple(cell)]])
                components.append(max(cells[tuple(cell)], cells[tuple(cell + normal)]))
        nodes, corners = np.unique(np.reshape(quads, (-1, 3)), axis=0, return_inverse=True)
        vertices = np.column_stack([self.coordinates[axis][nodes[:, axis]] for axis in range(3)])
        return vertices, corners.reshape(-1, 4), np.array(components)


def create_box_model(category: str, finish: str, rng: np.random.Generator) -> BoxModel:
    """Build a model of one of `CATEGORIES` with one of `FINISHES`. This replaces the current Blender scene."""
    width = rng.uniform(0.03, 0.07)
    grid = _build_ladder(width, rng) if category == "ladder" else _build_furniture(category == "chair", width, rng)
    vertices, quads, components = grid.extract_surface()
    vertices[:, [0, 2]] -= vertices.max(0)[[0, 2]] / 2
    if category != "ladder":  # Splay the legs.
        vertices[:, [0, 2]] *= 1 + rng.choice([0, 0.3]) * (grid.coordinates[1][3] - vertices[:, 1:2]).clip(0)

    bpy.ops.wm.read_factory_settings(use_empty=True)
    mesh = bpy.data.meshes.new(category)
    mesh.from_pydata(vertices.tolist(), [], quads.tolist())
    attribute: Any = mesh.attributes.new("component", "INT", "FACE")
    attribute.data.foreach_set("value", components.tolist())
    obj = bpy.data.objects.new(category, mesh)
    bpy.data.scenes[0].collection.objects.link(obj)
    if "beveled" in finish:
        bevel: Any = obj.modifiers.new("Bevel", "BEVEL")
        bevel.width = rng.uniform(0.05, 0.2) * width
        bevel.segments = int(rng.integers(1, 4))
    if "subdivided" in finish:
        subdivision: Any = obj.modifiers.new("Subdivision", "SUBSURF")
        subdivision.levels = int(rng.integers(1, 3))
    result: Any = obj.evaluated_get(bpy.context.evaluated_depsgraph_get()).data
    return BoxModel(
        np.array([vertex.co for vertex in result.vertices]),
        [list(polygon.vertices) for polygon in result.polygons],
        np.array([item.value for item in result.attributes["component"].data]),
        np.array(grid.prototypes),
    )


def _build_ladder(width: float, rng: np.random.Generator) -> _CellGrid:
    rung_count = int(rng.integers(3, 12))
    spacing = rng.uniform(0.1, 0.3)
    grid = _CellGrid([width, rng.uniform(0.3, 0.5), width], [*[spacing, width] * rung_count, 1.5 * spacing], [width])
    grid.add_instances((0,), (2,))
    grid.add_instances(*((1, 2 * index + 1) for index in range(rung_count)))
    return grid


def _build_furniture(has_back: bool, width: float, rng: np.random.Generator) -> _CellGrid:
    """Extrude four legs from a top, bridge them with rails, and extrude a back with slats."""
    overhang = [rng.uniform(0.03, 0.1)] * int(not has_back and rng.random() < 0.5)
    slat_count = int(rng.integers(2, 5))
    gap = rng.uniform(0.05, 0.09) * (1 if has_back else 3)
    grid = _CellGrid(
        [*overhang, width, *[gap, 0.8 * width] * slat_count, gap, width, *overhang],
        [rng.uniform(0.1, 0.2), 0.8 * width, rng.uniform(0.25, 0.4), width, *[0.4, 1.5 * width] * has_back],
        [*overhang, width, rng.uniform(0.3, 0.6), width, *overhang],
    )
    ends = (len(overhang), -1 - len(overhang))
    between = slice(ends[0] + 1, ends[1])
    grid.cells[:, 3] = BODY
    grid.add_instances(*((x, slice(3), z) for x, z in product(ends, ends)))
    if rng.random() < 0.7:
        grid.add_instances(*((x, 1, between) for x in ends))
    if rng.random() < 0.4:
        grid.add_instances(*((between, 1, z) for z in ends))
    if has_back:
        grid.cells[:, 5, 0] = BODY
        grid.add_instances((0, 4, 0), (-1, 4, 0))
        grid.add_instances(*((2 * index + 2, 4, 0) for index in range(slat_count)))
    return grid
