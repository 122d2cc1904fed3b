"""Parenting of a result's objects: as the proxy of their source, under an empty proxy, or without a parent."""

from dataclasses import dataclass, field

import bpy
import numpy as np
from bpy.types import Object
from mathutils import Matrix

from progrip_core.geometry.arrays import FloatArray
from progrip_core.geometry.transforms import make_affine

from ..bpy_utils import transforms
from ..bpy_utils.custom_properties import get_custom_property_names
from ..bpy_utils.datablocks import DatablockTracker
from ..bpy_utils.parenting import group_children_by_parent
from ..extraction.snapshot import SceneSnapshot, SourceObject
from .config import InstancingConfig

EMPTY_DISPLAY_FRACTION = 0.1  # Of the model size.
GROUP_DISPLAY_DIVISOR = 5  # The size of a group's largest part over the size of its empty.


@dataclass(frozen=True, eq=False)
class ParentAnchor:
    """A parent under which local transforms are aligned with the world and have no shear."""

    parent: Object | None = None
    parent_inverse: FloatArray = field(default_factory=lambda: np.eye(4))  # (4, 4) `matrix_parent_inverse` of children.
    world_to_basis: FloatArray = field(default_factory=lambda: np.eye(4))  # (4, 4) to `matrix_basis` of children.


class HierarchyBuilder:
    """Creates the proxies and empties of one build, and lists the new objects of each source."""

    def __init__(
        self,
        snapshot: SceneSnapshot,
        referenced_objects: set[Object],
        tracker: DatablockTracker,
        config: InstancingConfig,
    ) -> None:
        """Look up the source objects. Those in `referenced_objects` get a proxy with the same transform."""
        self.tracker = tracker
        self.sources: dict[SourceObject, Object] = snapshot.get_objects()
        self.objects: dict[SourceObject, list[Object]] = {source: [] for source in snapshot.source_objects}
        self.proxies: dict[SourceObject, Object] = {}
        self._followed_objects = referenced_objects | group_children_by_parent().keys()
        self._anchors: dict[SourceObject, ParentAnchor] = {}
        self._model_size = snapshot.source.mesh.size
        self._max_origin_distance = config.max_world_origin_distance * self._model_size
        # Part poses have no shear in model space, so anchors must reproduce that space.
        self._frames = {
            placement.source_object: source_mesh.local_to_model
            for source_mesh in snapshot.source_meshes
            for placement in source_mesh.placements
            if not placement.is_instance
        }

    def add_object(self, source: SourceObject, obj: Object) -> Object:
        """Register an object as generated from `source`, and return it."""
        self.objects[source].append(obj)
        return obj

    def create_proxy(self, source: SourceObject, data: bpy.types.Mesh | None = None) -> Object:
        """Create the object that inherits the source's transform, animation and children."""
        self.proxies[source] = self.tracker.create_proxy(self.sources[source], f"{source.name} root", data)
        return self.add_object(source, self.proxies[source])

    def has_fixed_origin(self, source: SourceObject) -> bool:
        """Return whether animation, constraints, its users or float32 precision depend on the source's origin."""
        original = self.sources[source]
        is_far = np.abs(source.world_matrix[:3, 3]).max() > self._max_origin_distance
        return bool(original.animation_data or original.constraints or original in self._followed_objects or is_far)

    def get_anchor(self, source: SourceObject) -> ParentAnchor:
        """Return the anchor for the source's parts, which is created on first use."""
        if source not in self._anchors:
            self._anchors[source] = self._create_anchor(source)
        return self._anchors[source]

    def parent_to_anchor(
        self, source: SourceObject, obj: Object, anchor: ParentAnchor, world_matrix: FloatArray
    ) -> None:
        """Parent an object and give it a (4, 4) world matrix. Shear requires an intermediate empty."""
        basis = anchor.world_to_basis @ world_matrix
        parent = anchor.parent
        parent_inverse = anchor.parent_inverse
        if transforms.has_shear(basis):
            scale_empty = self._create_empty(source, f"{obj.name} stretch")
            shear_free, basis = transforms.split_shear(basis)
            self.parent_to_anchor(source, scale_empty, ParentAnchor(parent, parent_inverse), shear_free)
            parent = scale_empty
            parent_inverse = np.eye(4)
        if parent:
            obj.parent = parent
            obj.matrix_parent_inverse = Matrix(parent_inverse.tolist())
        transforms.set_matrix_basis(obj, basis)

    def create_group_anchor(
        self, source: SourceObject, name: str, anchor: ParentAnchor, world_matrix: FloatArray, size: float
    ) -> ParentAnchor:
        """Create an empty at a (4, 4) world matrix, as the parent of objects of up to `size` model units."""
        empty = self._create_empty(source, name, size / GROUP_DISPLAY_DIVISOR)
        self.parent_to_anchor(source, empty, anchor, world_matrix)
        return ParentAnchor(empty, world_to_basis=np.linalg.inv(world_matrix))

    def _compute_display_size(self, source: SourceObject) -> float:
        return EMPTY_DISPLAY_FRACTION * self._model_size / transforms.compute_mean_scale(source.world_matrix)

    def _create_empty(self, source: SourceObject, name: str, size: float | None = None) -> Object:
        empty = self.add_object(source, self.tracker.create_object(name))
        empty.empty_display_size = size or self._compute_display_size(source)
        return empty

    def _create_anchor(self, source: SourceObject) -> ParentAnchor:
        original = self.sources[source]
        frame = self._frames.get(source, source.world_matrix)
        if transforms.is_similarity(source.world_matrix @ np.linalg.inv(frame)):
            needs_proxy = original.parent or self.has_fixed_origin(source) or _has_metadata(original)
            if len(self.sources) == 1 and not needs_proxy:
                return ParentAnchor()
            frame = source.world_matrix
        parent = self.create_proxy(source)
        parent.empty_display_size = self._compute_display_size(source)
        parent_inverse = make_affine(np.linalg.inv(frame[:3, :3]), np.zeros(3))
        world_to_basis = np.linalg.inv(source.world_matrix @ parent_inverse)
        if not transforms.is_similarity(parent_inverse):  # Exporters drop shear between a parent and its child.
            shear_free, parent_inverse = transforms.split_shear(parent_inverse)
            root = parent
            parent = self._create_empty(source, f"{source.name} stretch")
            self.parent_to_anchor(source, parent, ParentAnchor(root), shear_free)
        return ParentAnchor(parent, parent_inverse, world_to_basis)


def _has_metadata(obj: Object) -> bool:
    return bool(obj.asset_data or get_custom_property_names(obj))
