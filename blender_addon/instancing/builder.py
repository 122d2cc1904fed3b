"""Construction of linked objects from the core's result."""

from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import cache
from itertools import count
from typing import Any

import bpy
import numpy as np
from bpy.types import Collection, Context, Object, Scene

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import FloatArray
from progrip_core.result import Result

from ..bpy_utils import transforms
from ..bpy_utils.accessors import get_scene
from ..bpy_utils.attribute_transfer import extract_loose_geometry
from ..bpy_utils.collection_membership import exclude_from_light_linking, find_light_excluded_objects
from ..bpy_utils.custom_properties import copy_custom_properties
from ..bpy_utils.datablocks import DatablockTracker, copy_display_settings
from ..bpy_utils.modifiers import copy_modifiers
from ..bpy_utils.point_instancing import MIN_POINT_INSTANCE_COUNT, create_point_instancer
from ..bpy_utils.view_layer import ensure_object_mode, hide_objects
from ..extraction.snapshot import MeshPlacement, SceneSnapshot, SourceObject, describe_applied_modifiers
from ..extraction.split_analysis import NothingToSplitError, analyze_sources
from ..materials.material_slots import assign_materials
from ..materials.texture_coordinates import MaterialRemapper
from ..options import BuildOptions
from ..progress import map_generator, run_to_completion
from ..storage import schema
from ..storage.queries import get_part_index_and_frame
from ..storage.source_objects import unlink_sources
from . import source_metadata
from .baking import TextureBaker
from .config import DEFAULT_INSTANCING_CONFIG, InstancingConfig
from .hierarchy import HierarchyBuilder, ParentAnchor
from .instances import PlacedInstance, ScenePart, collect_scene_parts, exclude_sources, find_rescaled_sources
from .meshes import PreparedInstance, build_part_meshes, create_mesh
from .override_nodes import add_override_modifier
from .source_faces import compute_replaced_faces

MESH_PROGRESS_FRACTION = 0.6  # Approximate fraction of the build time that is spent on meshes.

InstanceKey = tuple[int, int, MeshPlacement]  # Part index, instance index and placement.
Membership = tuple[Collection, bool]  # A collection, and whether its light linking excludes the member.


def build_result(
    context: Context,
    snapshot: SceneSnapshot,
    result: Result,
    options: BuildOptions | None = None,
    config: InstancingConfig = DEFAULT_INSTANCING_CONFIG,
) -> Collection:
    """Replace the source objects with linked parts. `source_objects.restore_sources` reverses this.

    Args:
        context: Context whose scene contains the sources.
        snapshot: The sources as they were read.
        result: The core's result for `snapshot.source`.
        options: The user's build options.
        config: Instancing thresholds.

    Returns:
        The main collection of the result.
    """
    return run_to_completion(build_result_incrementally(context, snapshot, result, options, config))


def build_result_incrementally(
    context: Context,
    snapshot: SceneSnapshot,
    result: Result,
    options: BuildOptions | None = None,
    config: InstancingConfig = DEFAULT_INSTANCING_CONFIG,
) -> Generator[float, None, Collection]:
    """Run `build_result` in short steps, each yielding the completed fraction.

    Only the last step modifies the scene, and closing the generator before it deletes every new datablock. The
    generator must be closed before an undo or a file load.
    """
    tracker = DatablockTracker()
    try:
        builder = _ResultBuilder(get_scene(context), snapshot, result, options or BuildOptions(), tracker, config)
        yield from (0.0 for _ in builder.baker.bake_images(builder.parts, builder.options.uvs))
        yield from builder.create_meshes()
        yield from builder.create_instance_objects()
        builder.create_loose_geometry_objects()
        builder.duplicate_whole_sources()
        return builder.commit_to_scene(context)
    except ReferenceError:
        tracker.remove_datablocks()
        raise ProgripError("The source was deleted while ProGRIP was running") from None
    except BaseException:
        tracker.remove_datablocks()
        raise


class _ResultBuilder:
    """The state of one build."""

    def __init__(
        self,
        scene: Scene,
        snapshot: SceneSnapshot,
        result: Result,
        options: BuildOptions,
        tracker: DatablockTracker,
        config: InstancingConfig,
    ) -> None:
        self.snapshot = snapshot
        self.result = result
        self.options = options
        self.tracker = tracker
        self.config = config
        parts = collect_scene_parts(snapshot, result)
        self.analysis = analyze_sources(scene, snapshot, find_rescaled_sources(parts))
        sources = [source for source in snapshot.source_objects if source not in self.analysis.skip_reasons]
        if not sources:
            raise NothingToSplitError(self.analysis.notes)
        source_meshes, self.parts = exclude_sources(snapshot, parts, self.analysis.unsplit_reasons)
        self.next_part_index = max(len(result.built), *(part.index + 1 for part in parts))
        self.hierarchy = HierarchyBuilder(
            replace(snapshot, source_objects=sources), self.analysis.referenced_objects, tracker, config
        )
        self.remapper = MaterialRemapper(tracker)
        self.baker = TextureBaker(snapshot.source_meshes, tracker, config)
        self.replaced_faces = compute_replaced_faces(self.parts)
        self.loose_geometry = {
            source_mesh: extract_loose_geometry(source_mesh.arrays)
            for source_mesh in source_meshes
            if len(source_mesh.arrays.mesh.face_sizes)
        }
        self.placement_indices = {
            placement: index
            for source_mesh in snapshot.source_meshes
            for index, placement in enumerate(source_mesh.placements)
        }
        self.instancers = {placement.source_object for placement in self.placement_indices if placement.is_instance}
        self.prepared_instances: dict[ScenePart, list[PreparedInstance]] = {}
        self.duplicated_sources: set[SourceObject] = set()  # Copied whole, with all their modifiers.
        self.replacements: dict[SourceObject, Object] = {}  # Objects that take the name of their source.
        self.whole_part_records: dict[int, schema.PartRecord] = {}  # Of the sources that stay whole, by part index.
        self._mesh_duplicates: dict[Any, Any] = {}  # By the original mesh.
        self._default_display_sources: set[SourceObject] = set()
        self._find_unused_materials = cache(source_metadata.find_unused_materials)
        self._mesh_users: set[tuple[Any, SourceObject]] = set()  # Pairs whose metadata has been transferred.

    def create_meshes(self) -> Iterator[float]:
        step_count = sum(len(part.local_instances) for part in self.parts)
        step_numbers = count(1)
        for part in self.parts:
            if self._is_unchanged_source(part):
                self._duplicate_sources(part)
                continue
            name = self._get_part_name(part)
            steps = build_part_meshes(part, name, self.options, self.tracker, self.remapper, self.baker, self.config)
            instances = yield from map_generator(
                steps, lambda _: MESH_PROGRESS_FRACTION * next(step_numbers) / step_count
            )
            self.prepared_instances[part] = instances
            frames = {prepared.mesh_data: prepared.part_to_mesh for prepared in instances}
            for data, frame in frames.items():
                schema.write_mesh_record(data, part.index, frame)

    def create_instance_objects(self) -> Iterator[float]:
        anchors = {} if self.options.points else self._create_assembly_anchors()
        total_count = sum(map(len, self.prepared_instances.values()))
        completed_count = 0
        for part, instances in self.prepared_instances.items():
            for first, *others in self._group_point_instances(instances):
                anchor = anchors.get((part.index, first.instance.local_instance.index, first.instance.placement))
                prototype = self._create_instance_object(part, first, anchor)
                if others:
                    self._create_point_instancer(prototype, others)
                completed_count += 1 + len(others)
                yield MESH_PROGRESS_FRACTION + (1 - MESH_PROGRESS_FRACTION) * completed_count / total_count

    def create_loose_geometry_objects(self) -> None:
        for source_mesh, arrays in self.loose_geometry.items():
            if not arrays:
                continue
            name = f"{source_mesh.placements[0].source_object.name} loose edges"
            data = self.tracker.track_datablock(create_mesh(name, arrays, (None,), self.config))
            for placement in source_mesh.placements:
                source = placement.source_object
                obj = self._create_mesh_object(source, data)
                self.hierarchy.parent_to_anchor(source, obj, self.hierarchy.get_anchor(source), placement.world_matrix)
                self._copy_live_modifiers(obj, source, np.eye(4))

    def duplicate_whole_sources(self) -> None:
        """Duplicate each source that must not be split. Its mesh is a part, unless another duplicate made it one."""
        own_placements = {
            placement.source_object: (source_mesh, placement)
            for source_mesh in self.snapshot.source_meshes
            for placement in source_mesh.placements
            if not placement.is_instance
        }
        for source in self.analysis.whole_reasons:
            is_new_mesh = self.hierarchy.sources[source].data not in self._mesh_duplicates
            obj = self._duplicate_source(source)
            if is_new_mesh:
                schema.write_mesh_record(obj.data, self.next_part_index, np.eye(4))
                half_extents = np.ptp(obj.bound_box, axis=0) / 2
                self.whole_part_records[self.next_part_index] = schema.PartRecord(source.name, half_extents, None)
                self.next_part_index += 1
            faces = np.zeros(0, np.int64)
            source_mesh, placement = own_placements.get(source, (None, None))
            if source_mesh and not source.applied_modifiers:
                faces = source_mesh.face_offset + np.arange(len(source_mesh.arrays.mesh.face_sizes), dtype=np.int64)
            part_index, _ = get_part_index_and_frame(obj.data)
            placement_index = self.placement_indices[placement] if placement else 0
            schema.write_instance_record(obj, schema.InstanceRecord(part_index, 0.0, faces, np.eye(4), placement_index))

    def commit_to_scene(self, context: Any) -> Collection:
        """Link the new objects, unlink the sources, and return the main collection."""
        source_collections = self._find_source_collections(context.scene)
        ensure_object_mode(context)
        collections_by_parents = self._create_collections(source_collections)
        collection, *branches = collections_by_parents.values()
        self._write_result_records(collection, branches, source_collections)
        for source, proxy in self.hierarchy.proxies.items():
            source_metadata.transfer_asset_data(self.hierarchy.sources[source], proxy, self.hierarchy.objects[source])

        unlink_sources(context, collection)
        for memberships, child in collections_by_parents.items():
            for parent, is_light_excluded in memberships or [(context.scene.collection, False)]:
                parent.children.link(child)
                if is_light_excluded:
                    exclude_from_light_linking(parent, child)
        for source, obj in self.replacements.items():
            self.hierarchy.sources[source].name = f"{source.name} source"
            obj.name = source.name
        hidden_sources = [source for source in self.hierarchy.sources if source.is_hidden]
        hide_objects(context, [obj for source in hidden_sources for obj in self.hierarchy.objects[source]])
        return collection

    def _find_source_collections(self, scene: Any) -> dict[Object, list[Collection]]:
        collections: dict[Object, list[Collection]] = {original: [] for original in self.hierarchy.sources.values()}
        for collection in dict.fromkeys(
            [scene.collection, *scene.collection.children_recursive, *bpy.data.collections]
        ):
            for original in collections.keys() & set(collection.objects):
                collections[original].append(collection)
        return collections

    def _create_collections(
        self, source_collections: dict[Object, list[Collection]]
    ) -> dict[tuple[Membership, ...], Collection]:
        """Create and fill one collection for each distinct set of collections that contains a source."""
        collections: dict[tuple[Membership, ...], Collection] = {}
        excluded_objects = cache(find_light_excluded_objects)
        for source, original in self.hierarchy.sources.items():
            parents = tuple((parent, original in excluded_objects(parent)) for parent in source_collections[original])
            if parents not in collections:
                name = self.options.name if self.options.name and not collections else f"{source.name} parts"
                collections[parents] = self.tracker.track_datablock(bpy.data.collections.new(name))
            for obj in self.hierarchy.objects[source]:
                collections[parents].objects.link(obj)
                if not schema.has_record(obj):
                    obj[schema.PROPERTY_NAME] = {}
        return collections

    def _write_result_records(
        self, collection: Collection, branches: list[Collection], source_collections: dict[Object, list[Collection]]
    ) -> None:
        rebuilt_sources = [source for source in self.hierarchy.sources if source not in self.duplicated_sources]
        notes = [*self.analysis.notes, *describe_applied_modifiers(rebuilt_sources), *self.remapper.notes]
        notes += self.baker.notes + self.result.notes
        result = replace(self.result, near_misses=self._select_linkable_near_misses())
        schema.write_result_record(collection, self.snapshot, result, notes)
        if self.analysis.skip_reasons:
            pairs = enumerate(self.snapshot.get_objects().items())
            skipped = {index: obj for index, (source, obj) in pairs if source in self.analysis.skip_reasons}
            schema.write_skipped_objects(collection, skipped)
        for part_index, record in self.whole_part_records.items():
            schema.write_part_record(collection, part_index, record)
        schema.get_result_record(collection)["branches"] = {str(index): branch for index, branch in enumerate(branches)}
        for part in self.parts:
            schema.write_part_record(collection, part.index, replace(part.part, name=self._get_part_name(part)))
        for source, original in self.hierarchy.sources.items():
            proxy = self.hierarchy.proxies.get(source)
            schema.write_source_entry(collection, original, proxy, source_collections[original])

    def _select_linkable_near_misses(self) -> list[Any]:
        """Return the near misses whose part was built and whose faces are in no source that stays whole."""
        part_indices = {part.index for part in self.parts}
        return [
            near_miss
            for near_miss in self.result.near_misses
            if near_miss.part in part_indices
            and not any(
                placement.source_object in self.analysis.unsplit_reasons
                for placement in self.snapshot.get_source_mesh(near_miss.faces).placements
            )
        ]

    def _get_part_name(self, part: ScenePart) -> str:
        first = part.local_instances[0]
        source = first.source_mesh.placements[0].source_object
        is_whole_object = first.is_whole_mesh and source not in self.instancers
        return source.name if is_whole_object else f"{source.name} {part.part.name}"

    def _is_unchanged_source(self, part: ScenePart) -> bool:
        """Return whether the part is one whole source mesh that needs no modification."""
        first = part.local_instances[0]
        placements = first.source_mesh.placements
        if len(part.local_instances) > 1 or not first.is_whole_mesh or part.is_implicit:
            return False
        is_resampled = first.correspondence is not None and first.correspondence.weights is not None
        has_node_instances = any(placement.source_object in self.instancers for placement in placements)
        datablock_count = len({self.hierarchy.sources[placement.source_object].data for placement in placements})
        needs_flip = self.options.flip_mirrored and any(
            transforms.is_reflection(placement.world_matrix) for placement in placements
        )
        needs_instancer = self.options.points and len(placements) >= MIN_POINT_INSTANCE_COUNT
        return datablock_count == 1 and not (is_resampled or has_node_instances or needs_flip or needs_instancer)

    def _duplicate_sources(self, part: ScenePart) -> None:
        """Build an unchanged part with `ID.copy`, which preserves all data and modifiers."""
        instance = part.local_instances[0]
        placements = instance.source_mesh.placements
        objects = [self._duplicate_source(placement.source_object) for placement in placements]
        for obj, placement in zip(objects, placements, strict=True):
            self._write_instance_record(obj, part, PlacedInstance(instance, placement), np.eye(4))
        schema.write_mesh_record(objects[0].data, part.index, instance.pose)
        self.loose_geometry[instance.source_mesh] = None

    def _duplicate_source(self, source: SourceObject) -> Any:
        original: Any = self.hierarchy.sources[source]
        if original.data not in self._mesh_duplicates:
            self._mesh_duplicates[original.data] = self.tracker.track_datablock(original.data.copy())
        obj = self.hierarchy.add_object(source, self.tracker.track_datablock(original.copy()))
        obj.use_fake_user = False
        obj.data = self._mesh_duplicates[original.data]
        self.duplicated_sources.add(source)
        self.hierarchy.proxies[source] = obj
        self.replacements[source] = obj
        return obj

    def _group_point_instances(self, instances: list[PreparedInstance]) -> list[list[PreparedInstance]]:
        """Return groups whose first member becomes an object, and whose other members are instanced on points."""
        if not self.options.points:
            return [[prepared] for prepared in instances]
        groups: dict[object, list[PreparedInstance]] = {}
        for prepared in instances:
            placement = prepared.instance.placement
            source = placement.source_object
            needs_object = source.live_modifiers or transforms.has_shear(placement.world_matrix @ prepared.pose)
            shared_state = (source, prepared.mesh_data, prepared.override_index, prepared.materials)
            groups.setdefault(prepared if needs_object else shared_state, []).append(prepared)
        batches = []
        for group in groups.values():
            batches += [group] if len(group) >= MIN_POINT_INSTANCE_COUNT else [[prepared] for prepared in group]
        return batches

    def _create_instance_object(
        self, part: ScenePart, prepared: PreparedInstance, anchor: ParentAnchor | None
    ) -> Object:
        local_instance = prepared.instance.local_instance
        placement = prepared.instance.placement
        source = placement.source_object
        is_whole_object = (
            local_instance.is_whole_mesh
            and source not in self.instancers
            and not self.loose_geometry.get(local_instance.source_mesh)
        )
        if is_whole_object and (obj := self._try_create_replacement(source, prepared)):
            self.replacements[source] = obj
        else:
            obj = self._create_mesh_object(source, prepared.mesh_data)
            anchor = anchor or self.hierarchy.get_anchor(source)
            self.hierarchy.parent_to_anchor(source, obj, anchor, placement.world_matrix @ prepared.pose)
        assign_materials(obj, prepared.materials)
        self._transfer_metadata(obj, prepared.instance)
        if prepared.override_node_group:
            add_override_modifier(obj, prepared.override_node_group, prepared.override_index)
        self._copy_live_modifiers(obj, source, prepared.pose)
        self._write_instance_record(obj, part, prepared.instance, prepared.pose)
        return obj

    def _transfer_metadata(self, obj: Any, instance: PlacedInstance) -> None:
        """Give a part's object and mesh the properties, vertex groups and unused material slots of their source."""
        source = instance.placement.source_object
        original: Any = self.hierarchy.sources[source]
        source_metadata.transfer_shader_properties(original, obj, self.analysis.shader_properties.get(source, []))
        if (obj.data, source) in self._mesh_users:
            return
        self._mesh_users.add((obj.data, source))
        source_mesh = instance.local_instance.source_mesh
        source_metadata.append_material_slots(obj.data, self._find_unused_materials(source_mesh, instance.placement))
        source_metadata.add_missing_vertex_groups(obj, source_mesh)
        if conflicts := source_metadata.transfer_mesh_properties(original, obj.data):
            # A shared mesh holds one value, so the others go to the object that represents their source.
            owner = self.hierarchy.proxies.get(source, obj)
            copy_custom_properties(original.data, owner, [name for name in conflicts if name not in original])

    def _try_create_replacement(self, source: SourceObject, prepared: PreparedInstance) -> Object | None:
        """Create the instance as the source's proxy, or return None if that would move a fixed origin or add shear."""
        mesh_size = prepared.instance.local_instance.source_mesh.arrays.mesh.size
        if np.allclose(prepared.pose, np.eye(4), atol=self.config.identity_pose_tolerance * max(1, mesh_size)):
            return self.hierarchy.create_proxy(source, prepared.mesh_data)
        basis = np.array(self.hierarchy.sources[source].matrix_basis, np.float64) @ prepared.pose
        if self.hierarchy.has_fixed_origin(source) or transforms.has_shear(basis):
            return None
        obj = self.hierarchy.create_proxy(source, prepared.mesh_data)
        transforms.clear_delta_transforms(obj)
        transforms.set_matrix_basis(obj, basis)
        return obj

    def _create_point_instancer(self, prototype: Object, instances: list[PreparedInstance]) -> None:
        source = instances[0].instance.placement.source_object
        anchor = self.hierarchy.get_anchor(source)
        matrices = np.array(
            [anchor.world_to_basis @ prepared.instance.placement.world_matrix @ prepared.pose for prepared in instances]
        )
        instancer = self.hierarchy.add_object(source, create_point_instancer(prototype, matrices, self.tracker))
        copy_display_settings(prototype, instancer)
        local_anchor = ParentAnchor(anchor.parent, anchor.parent_inverse)
        self.hierarchy.parent_to_anchor(source, instancer, local_anchor, np.eye(4))

    def _create_mesh_object(self, source: SourceObject, data: bpy.types.Mesh) -> Object:
        obj = self.hierarchy.add_object(source, self.tracker.create_object(data.name, data))
        if source not in self._default_display_sources and not copy_display_settings(
            self.hierarchy.sources[source], obj
        ):
            self._default_display_sources.add(source)
        return obj

    def _copy_live_modifiers(self, obj: Object, source: SourceObject, pose: FloatArray) -> None:
        if source.live_modifiers:
            length_scale = 1 / transforms.compute_mean_scale(pose)
            copy_modifiers(self.hierarchy.sources[source], obj, source.live_modifiers, length_scale)

    def _write_instance_record(self, obj: Object, part: ScenePart, instance: PlacedInstance, pose: FloatArray) -> None:
        faces = self.replaced_faces.get(instance.local_instance, np.zeros(0, np.int64))
        record = schema.InstanceRecord(
            part.index, instance.error, faces, pose, self.placement_indices[instance.placement]
        )
        schema.write_instance_record(obj, record)

    def _create_assembly_anchors(self) -> dict[InstanceKey, ParentAnchor]:
        """Create an empty for each occurrence of an assembly, and return it as the anchor of each member."""
        source_meshes = {
            (part.index, instance.index): instance.source_mesh
            for part in self.prepared_instances
            for instance in part.local_instances
        }
        part_sizes = {part.index: part.mesh.size for part in self.prepared_instances}
        anchors: dict[InstanceKey, ParentAnchor] = {}
        for assembly in self.result.program.assemblies:
            for matrix, instance_indices in zip(assembly.matrices, assembly.copies.tolist(), strict=True):
                members = list(zip(assembly.parts.tolist(), instance_indices, strict=True))
                member_meshes = {source_meshes.get(member) for member in members}
                if len(member_meshes) > 1 or not (source_mesh := member_meshes.pop()):
                    continue  # Separate source objects keep their existing hierarchy.
                size = max(part_sizes[part_index] for part_index, _ in members)
                for placement in source_mesh.placements:
                    source = placement.source_object
                    world_matrix = placement.world_matrix @ np.linalg.solve(source_mesh.local_to_model, matrix)
                    name = f"{source.name} {assembly.name}"
                    parent_anchor = self.hierarchy.get_anchor(source)
                    anchor = self.hierarchy.create_group_anchor(source, name, parent_anchor, world_matrix, size)
                    anchors |= {(*member, placement): anchor for member in members}
        return anchors
