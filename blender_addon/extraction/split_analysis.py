"""Selection of the source objects that must stay whole, because their parts would evaluate or render differently."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import bpy
from bpy.types import Collection, Object, Scene

from progrip_core.errors import ProgripError

from ..bpy_utils.datablocks import DatablockKey
from ..bpy_utils.references import Reference, find_references
from ..materials.material_slots import get_material, get_object_material_keys
from ..materials.object_inputs import RANDOM_INPUT, ObjectInputs, find_object_inputs
from ..materials.texture_coordinates import find_used_coordinates
from . import reference_usage
from .modifier_inputs import ModifierAnalyzer
from .snapshot import SceneSnapshot, SourceObject
from .validation import get_animated_data_paths

# Generated coordinates ignore these modifiers, whereas the attribute that replaces them is computed afterward.
DEFORMING_MODIFIERS = (
    *("CAST", "CURVE", "DISPLACE", "LAPLACIANDEFORM", "LATTICE", "MESH_DEFORM", "SHRINKWRAP", "SIMPLE_DEFORM"),
    *("SMOOTH", "CORRECTIVE_SMOOTH", "LAPLACIANSMOOTH", "SURFACE_DEFORM", "WARP"),
)
# Object coordinates follow these live modifiers, whereas the attribute that replaces them is only interpolated.
OFFSETTING_MODIFIERS = ("SUBSURF", "SOLIDIFY", "WIREFRAME", "SMOOTH")
INHERITED_SHADER_PROPERTIES = ("color", "pass_index")


class NothingToSplitError(ProgripError):
    """Every source must stay in the scene as it is."""

    def __init__(self, notes: list[str]) -> None:
        """Keep the message about each source in `notes`, and show the first."""
        super().__init__(notes[0].removesuffix("."))
        self.notes = notes


@dataclass
class SplitAnalysis:
    """What a build must do to keep the evaluation of each source. A reason is a clause for the user."""

    whole_reasons: dict[SourceObject, str] = field(default_factory=dict)  # Replaced by a duplicate.
    skip_reasons: dict[SourceObject, str] = field(default_factory=dict)  # Not even that: left in their collections.
    referenced_objects: set[Object] = field(default_factory=set)  # These need a proxy with the same transform.
    shader_properties: dict[SourceObject, list[str]] = field(default_factory=dict)  # To copy to each part.

    @cached_property
    def unsplit_reasons(self) -> dict[SourceObject, str]:
        """The reason for each source that is duplicated or skipped."""
        return self.whole_reasons | self.skip_reasons

    @property
    def notes(self) -> list[str]:
        """A message for the user about each source that is not split."""
        return [f'Left "{source.name}" whole: {reason}.' for source, reason in self.unsplit_reasons.items()]


def analyze_sources(scene: Scene, snapshot: SceneSnapshot, rescaled_sources: set[SourceObject]) -> SplitAnalysis:
    """Analyze the sources and their users in the current file.

    Args:
        scene: The scene whose render settings apply.
        snapshot: The sources as they were read.
        rescaled_sources: The sources that would have a part with another scale than their own.
    """
    analyzer = _SourceAnalyzer(scene, snapshot, rescaled_sources)
    analysis = SplitAnalysis(referenced_objects=analyzer.references.keys() & set(analyzer.objects.values()))
    for source in snapshot.source_objects:
        if reason := next(analyzer.iterate_skip_reasons(source), None):
            analysis.skip_reasons[source] = reason
        elif reason := next(analyzer.iterate_whole_reasons(source), None):
            analysis.whole_reasons[source] = reason
        elif names := analyzer.get_shader_properties(source):
            analysis.shader_properties[source] = names
    return analysis


class _SourceAnalyzer:
    """The lookups that all sources share."""

    def __init__(self, scene: Scene, snapshot: SceneSnapshot, rescaled_sources: set[SourceObject]) -> None:
        self.objects: dict[SourceObject, Any] = snapshot.get_objects()
        self._is_resampled = not snapshot.allows_live_modifiers
        self._rescaled_sources = rescaled_sources
        self._modifier_analyzer = ModifierAnalyzer(scene)
        self._find_object_inputs = cache(lambda key: find_object_inputs(get_material(key)))
        self._find_used_coordinates = cache(find_used_coordinates)
        self._materials: dict[SourceObject, dict[DatablockKey, None]] = {source: {} for source in self.objects}
        self._instancers = set()
        for source_mesh in snapshot.source_meshes:
            for placement in source_mesh.placements:
                self._materials[placement.source_object] |= {key: None for key in placement.materials if key}
                if placement.is_instance:
                    self._instancers.add(placement.source_object)
        self._vertex_children = {obj.parent: obj for obj in bpy.data.objects if obj.parent_type.startswith("VERTEX")}

        originals = set(self.objects.values())
        self.references: dict[Any, list[Reference]] = {}
        # Meshes are queried only for users that are not their own objects, which would all have to be traversed.
        mesh_users = bpy.data.user_map(subset=list({obj.data for obj in originals}))
        meshes = [data for data, users in mesh_users.items() if any(_get_data(user) != data for user in users)]
        for reference in find_references([*originals, *meshes, *bpy.data.collections]):
            self.references.setdefault(reference.target, []).append(reference)
        self._collection_whole_reasons: dict[Object, str] = {}
        self._collection_skip_reasons: dict[Object, str] = {}
        for collection in filter(self.references.__contains__, bpy.data.collections):
            self._analyze_collection(collection)

    def iterate_skip_reasons(self, source: SourceObject) -> Iterator[str]:
        obj = self.objects[source]
        if obj in self._collection_skip_reasons:
            yield self._collection_skip_reasons[obj]
        for reference in self.references.get(obj.data, ()):
            yield f"{reference_usage.describe_user(reference)} reads its mesh"
        if obj.rigid_body_constraint:
            yield "it is a rigid body constraint"

    def iterate_whole_reasons(self, source: SourceObject) -> Iterator[str]:
        obj = self.objects[source]
        if source.non_mesh_types:
            yield f"its Geometry Nodes make more than meshes ({', '.join(sorted(source.non_mesh_types))})"
        for reference in self.references.get(obj, ()):
            if not reference_usage.accepts_proxy(reference):
                yield f"{reference_usage.describe_user(reference)} reads its geometry or data"
        if obj in self._collection_whole_reasons:
            yield self._collection_whole_reasons[obj]
        if obj in self._vertex_children:
            yield f'"{self._vertex_children[obj].name}" is parented to its vertices'
        for name in source.applied_modifiers:
            for loss in self._modifier_analyzer.iterate_losses(obj, obj.modifiers[name], self._is_resampled):
                yield f'its modifier "{name}" {loss}'
        for key in self._materials[source]:
            for description in self._iterate_material_losses(source, key):
                yield f'its material "{key[0]}" reads {description}'
        yield from _iterate_object_losses(obj)

    def get_shader_properties(self, source: SourceObject) -> list[str]:
        """Return the custom properties of the source or its mesh that its materials read."""
        obj = self.objects[source]
        paths = [path for key in self._materials[source] for path in self._find_object_inputs(key).property_paths]
        return [name for name in map(_get_property_name, paths) if name in obj or name in obj.data]

    def _iterate_material_losses(self, source: SourceObject, key: DatablockKey) -> Iterator[str]:
        obj = self.objects[source]
        inputs: ObjectInputs = self._find_object_inputs(key)
        yield from inputs.fixed_inputs
        if inputs.reads_scale and source in self._rescaled_sources:
            yield "the object's scale for its displacement"
        for path in inputs.property_paths:
            if source in self._instancers or not _is_copyable_property(obj, path):
                yield f"the object's property {path}"
        if obj.modifiers:
            coordinate_types = self._find_used_coordinates(key)
            types = {name: obj.modifiers[name].type for name in (*source.applied_modifiers, *source.live_modifiers)}
            if "Generated" in coordinate_types and any(
                types[name] in DEFORMING_MODIFIERS for name in source.applied_modifiers
            ):
                yield "Generated coordinates from before its modifiers"
            if "Object" in coordinate_types and any(
                types[name] in OFFSETTING_MODIFIERS for name in source.live_modifiers
            ):
                yield "Object coordinates from after its modifiers"

    def _analyze_collection(self, collection: Collection) -> None:
        """Record what the users of a collection require of the objects in it."""
        references = self.references[collection]
        members = [obj for nested in (collection, *collection.children_recursive) for obj in nested.objects]
        for reference in references:
            if not reference_usage.accepts_parts(reference):
                can_nest = reference_usage.accepts_subcollection(reference)
                reasons = self._collection_whole_reasons if can_nest else self._collection_skip_reasons
                user = reference_usage.describe_user(reference)
                reasons |= dict.fromkeys(members, f'{user} reads its collection "{collection.name}"')
        # The random value of an instanced object depends on its index in the collection.
        if any(reference.name == "instance_collection" for reference in references) and any(
            RANDOM_INPUT in self._find_object_inputs(key).fixed_inputs
            for obj in members
            for key in get_object_material_keys(obj)
        ):
            reason = f'a material in the instanced collection "{collection.name}" reads {RANDOM_INPUT}'
            self._collection_skip_reasons |= dict.fromkeys(members, reason)


def _get_data(user: Any) -> Any:
    return user.data if isinstance(user, Object) else None


def _get_property_name(path: str) -> str:
    """Return the custom property that an Attribute node names either directly or as `["name"]`."""
    return path.removeprefix('["').removesuffix('"]')


def _is_copyable_property(obj: Any, path: str) -> bool:
    """Return whether parts can have the value that an Attribute node reads from the object."""
    name = _get_property_name(path)
    if name in obj or name in obj.data:
        return f'["{bpy.utils.escape_identifier(name)}"]' not in get_animated_data_paths(obj)
    is_builtin = any(path.split(".")[0].split("[")[0] in owner.bl_rna.properties for owner in (obj, obj.data))
    return path in INHERITED_SHADER_PROPERTIES or not is_builtin


def _iterate_object_losses(obj: Any) -> Iterator[str]:
    if obj.field and obj.field.type != "NONE":
        yield "it is a force field"
    if get_animated_data_paths(obj.data):
        yield "a property of its mesh is animated"
    for track in obj.animation_data.nla_tracks if obj.animation_data else ():
        if track.is_solo or any(
            strip.type != "CLIP" or strip.use_animated_influence or strip.use_animated_time or strip.modifiers
            for strip in track.strips
        ):
            yield f'its NLA track "{track.name}" cannot be copied to another object'
    ancestor = obj.parent
    while ancestor:
        if ancestor.instance_type in ("VERTS", "FACES"):
            yield f'"{ancestor.name}" instances it on its mesh'
        ancestor = ancestor.parent
