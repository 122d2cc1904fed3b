"""New meshes for a part whose instances are existing objects, as corrections need them."""

from collections.abc import Generator
from dataclasses import replace

import numpy as np

from progrip_core.worker.tasks import Task

from ..bpy_utils.datablocks import DatablockTracker
from ..extraction.config import DEFAULT_EXTRACTION_CONFIG
from ..extraction.core_input import create_source
from ..extraction.snapshot import index_source_materials
from ..options import BuildOptions
from ..progress import ProgressGenerator, call_worker
from .baking import TextureBaker
from .config import DEFAULT_INSTANCING_CONFIG, InstancingConfig
from .instances import ScenePart
from .meshes import PreparedInstance, build_part_meshes


def rebuild_part_meshes(
    part: ScenePart, name: str, config: InstancingConfig = DEFAULT_INSTANCING_CONFIG
) -> Generator[object, None, list[PreparedInstance]]:
    """Run `build_part_meshes` on a part with one source mesh per instance, each in its own coordinates.

    If an instance has other faces than the part, no UVs reproduce its textures, so the part is unwrapped and baked.
    """
    options = BuildOptions()
    tracker = DatablockTracker()
    part = yield from _attach_atlases(part)
    baker = TextureBaker([instance.source_mesh for instance in part.local_instances], tracker, config)
    yield from baker.bake_images([part], options.uvs)
    return (yield from build_part_meshes(part, name, options, tracker, baker=baker, config=config))


def _attach_atlases(part: ScenePart) -> ProgressGenerator[ScenePart]:
    instances = part.local_instances
    correspondences = [instance.correspondence for instance in instances if instance.correspondence]
    if all(correspondence.weights is None for correspondence in correspondences):
        return part
    source_meshes = [instance.source_mesh for instance in instances]
    sources = [create_source([source_mesh], True, DEFAULT_EXTRACTION_CONFIG) for source_mesh in source_meshes]
    if all(source.face_pixels is None for source in sources):
        return part

    face_ends = np.cumsum([len(source.mesh.face_sizes) for source in sources], dtype=np.int64)
    face_materials = np.split(index_source_materials(source_meshes)[0], face_ends[:-1])
    sources = [
        replace(source, face_materials=materials, corner_appearances=None)
        for source, materials in zip(sources, face_materials, strict=True)
    ]
    poses = [instance.pose for instance in instances]
    faces = [correspondence.faces for correspondence in correspondences]
    atlases = yield from call_worker("Baking", Task.COMPUTE_INSTANCE_ATLASES, part.mesh, sources, poses, faces)
    baked_instances = [
        replace(instance, correspondence=replace(correspondence, baked=atlas))
        for instance, correspondence, atlas in zip(instances, correspondences, atlases, strict=True)
    ]
    return replace(part, local_instances=baked_instances)
