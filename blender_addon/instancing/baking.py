"""Baking of each instance's images in its part's UV layout, and copies of the materials that use them.

Textures of different materials that have the same role are baked into one image, so a face may span several materials.
"""

import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import bpy
import numpy as np

from progrip_core.geometry.arrays import FloatArray
from progrip_core.result import Atlas, UVLayout

from ..bpy_utils.datablocks import DatablockKey, DatablockTracker, get_datablock_key
from ..extraction.snapshot import SourceMesh, index_source_materials
from ..materials.material_slots import get_material
from ..materials.texture_coordinates import ORIGINAL_MATERIAL_PROPERTY
from ..materials.textures import ImageTexture, compute_material_signature, find_texture_roles
from ..options import UvMode
from ..storage.schema import BAKED_PROPERTY
from .config import InstancingConfig
from .instances import ScenePart

TANGENT_ROTATION_SCALE = 127  # `Atlas.tangent_rotations` are fixed-point values with this unit.


class _BakedTexture(NamedTuple):
    colors: FloatArray  # (N, 4) float32, at the used pixels of a layout.
    source_images: list[Any]


class _ImageSet(NamedTuple):
    """The images of the instances whose pixels agree."""

    name: str
    images: dict[object, Any]  # By texture role.
    block_means: dict[object, FloatArray]  # (B, 4) by texture role.


class TextureBaker:
    """Creates the baked images and materials of one build."""

    def __init__(self, source_meshes: list[SourceMesh], tracker: DatablockTracker, config: InstancingConfig) -> None:
        """`Atlas.materials` index the materials of `source_meshes`. New datablocks are registered with `tracker`."""
        self._source_meshes = source_meshes
        self._tracker = tracker
        self._config = config
        self._representatives: dict[Atlas, Atlas] = {}
        self._image_sets: dict[Atlas, _ImageSet] = {}  # By representative.
        self._equivalent_materials: dict[tuple[DatablockKey | None, str], DatablockKey | None] = {}
        self._materials_by_signature: dict[object, DatablockKey | None] = {}
        self._baked_materials: dict[tuple[Atlas, DatablockKey], DatablockKey] = {}

    def bake_images(self, parts: list[ScenePart], uv_mode: UvMode) -> Iterator[None]:
        """Bake the images that these parts need, yielding between chunks of pixels."""
        baked_parts = [part for part in parts if part.atlases]
        if not baked_parts:
            return
        uv_maps = {
            key: source_mesh.arrays.active_layer_names.render_uv
            for source_mesh in self._source_meshes
            for key in source_mesh.placements[0].materials
        }
        material_keys = index_source_materials(self._source_meshes)[1]
        material_textures = [find_texture_roles(get_material(key), uv_maps[key]) for key in material_keys]
        source_pixels: dict[Any, FloatArray] = {}  # By image, least recently read first.
        for part in baked_parts:
            references: list[Atlas] = []
            for atlas in part.atlases:
                if references and uv_mode == "share":
                    self._representatives[atlas] = references[0]
                    continue
                textures = yield from self._bake_textures(atlas, material_textures, source_pixels)
                self._add_instance(part.part.name, atlas, textures, references)
                yield

    def get_representative(self, atlas: Atlas) -> Atlas:
        """Return the atlas whose images `atlas` uses. Instances whose pixels agree have the same one."""
        return self._representatives[atlas]

    def get_equivalent_material(self, key: DatablockKey | None, uv_map: str) -> DatablockKey | None:
        """Return one material for all those that baking makes equal, such as the pages of a scan's atlas."""
        if (key, uv_map) not in self._equivalent_materials:
            signature = key and compute_material_signature(get_material(key), uv_map)
            self._equivalent_materials[key, uv_map] = self._materials_by_signature.setdefault(signature, key)
        return self._equivalent_materials[key, uv_map]

    def get_baked_material(self, atlas: Atlas, original: DatablockKey | None, uv_map: str) -> DatablockKey | None:
        """Return the copy of `original` that reads the atlas's images, which is created on first use."""
        if not original:
            return None
        atlas = self._representatives[atlas]
        if (atlas, original) not in self._baked_materials:
            self._baked_materials[atlas, original] = self._copy_material(original, self._image_sets[atlas], uv_map)
        return self._baked_materials[atlas, original]

    @property
    def notes(self) -> list[str]:
        """A message for the user about the new images, if there are any."""
        count = sum(len(image_set.images) for image_set in self._image_sets.values())
        return [f"Linked and implicit parts have new UVs, and new, packed images ({count})."] if count else []

    def _bake_textures(
        self, atlas: Atlas, material_textures: list[dict[object, ImageTexture]], source_pixels: dict[Any, FloatArray]
    ) -> Generator[None, None, dict[object, _BakedTexture]]:
        """Resample the textures, given by material index and role. Return the result by role."""
        baked: dict[object, _BakedTexture] = {}
        for material_index in np.flatnonzero(np.bincount(atlas.materials)).tolist():
            texels = np.flatnonzero(atlas.materials == material_index)
            for role, texture in material_textures[material_index].items():
                if role not in baked:
                    baked[role] = _BakedTexture(np.full((len(atlas.materials), 4), np.nan, np.float32), [])
                baked[role].source_images.append(texture.node.image)
                pixels = self._read_cached_pixels(texture.node.image, source_pixels)
                for chunk in np.array_split(texels, 1 + len(texels) // self._config.pixels_per_step):
                    yield
                    baked[role].colors[chunk] = _sample_atlas(pixels, texture, atlas, chunk)
        for colors, _ in baked.values():
            _fill_plain_pixels(colors, atlas.layout, self._config.max_median_sample_count)
        return baked

    def _read_cached_pixels(self, image: Any, cache: dict[Any, FloatArray]) -> FloatArray:
        pixels = cache.pop(image) if image in cache else read_image_pixels(image)
        while sum(each.nbytes for each in cache.values()) > self._config.max_cached_image_bytes:
            del cache[next(iter(cache))]
        cache[image] = pixels
        return pixels

    def _add_instance(
        self, part_name: str, atlas: Atlas, textures: dict[object, _BakedTexture], references: list[Atlas]
    ) -> None:
        """Assign `atlas` to the first of `references` with the same pixels, or create its images and append it."""
        config = self._config
        block_means = {
            role: _compute_block_means(atlas.layout, texture.colors, config.comparison_block_size)
            for role, texture in textures.items()
        }
        for reference in references[: config.max_reference_images]:
            reference_means = self._image_sets[reference].block_means
            if reference_means.keys() == block_means.keys() and all(
                np.abs(means - reference_means[role]).max() <= config.shared_pixel_tolerance
                for role, means in block_means.items()
            ):
                self._representatives[atlas] = reference
                return
        references.append(atlas)
        name = f"{part_name} {len(references)}"
        images = {role: self._create_image(name, atlas.layout, texture) for role, texture in textures.items()}
        self._representatives[atlas] = atlas
        self._image_sets[atlas] = _ImageSet(name, images, block_means)

    def _create_image(self, instance_name: str, layout: UVLayout, texture: _BakedTexture) -> Any:
        template = texture.source_images[0]
        has_alpha = bool(texture.colors[:, 3].min() < self._config.min_opaque_alpha)
        name = f"{bpy.path.display_name_from_filepath(template.name)} {instance_name}"
        image: Any = self._tracker.track_datablock(
            bpy.data.images.new(name, *layout.size, alpha=has_alpha, float_buffer=template.is_float)
        )
        if not template.is_float or template.colorspace_settings.is_data:  # Other float images load as linear.
            image.colorspace_settings.name = template.colorspace_settings.name
        if not template.is_float or template.alpha_mode in ("CHANNEL_PACKED", "NONE"):
            image.alpha_mode = template.alpha_mode
        # The mean color between the charts minimizes bleeding in coarse mipmaps.
        background = texture.colors[:: self._config.background_sample_stride].mean(0)
        pixels = np.tile(background, (layout.size[0] * layout.size[1], 1))
        pixels[layout.pixels] = texture.colors
        image.pixels.foreach_set(pixels.ravel())
        if not has_alpha and all(source.file_format == "JPEG" for source in texture.source_images):
            _pack_as_jpeg(image, self._config.jpeg_quality)
        else:
            image.pack()
        image[BAKED_PROPERTY] = True
        return image

    def _copy_material(self, original: DatablockKey, image_set: _ImageSet, uv_map: str) -> DatablockKey:
        material = get_material(original)
        textures = find_texture_roles(material, uv_map)
        roles = {role: texture for role, texture in textures.items() if role in image_set.images}
        if not roles:
            return original
        material = self._tracker.track_datablock(material.copy())
        material[ORIGINAL_MATERIAL_PROPERTY] = material.get(ORIGINAL_MATERIAL_PROPERTY, original[0])
        material.name = f"{material[ORIGINAL_MATERIAL_PROPERTY]} {image_set.name}"
        copied_groups = set()
        for role, texture in roles.items():
            tree = material.node_tree
            for group in texture.path[:-1]:
                group = tree.nodes[group.name]
                if group not in copied_groups:
                    group.node_tree = self._tracker.track_datablock(group.node_tree.copy())
                    group.node_tree[BAKED_PROPERTY] = True
                    copied_groups.add(group)
                tree = group.node_tree
            node = tree.nodes[texture.node.name]
            node.image = image_set.images[role]
            node.extension = "EXTEND"
            for link in node.inputs["Vector"].links:
                tree.links.remove(link)
        for node in material.node_tree.nodes:
            if node.type == "NORMAL_MAP" and node.uv_map == uv_map:
                node.uv_map = ""  # The render UV map, under any name.
        return get_datablock_key(material)


def read_image_pixels(image: Any) -> FloatArray:
    """Return (height, width, 4) float32 pixels, or (height, width, 1) for a grayscale float image."""
    pixels = np.empty((*image.size[:][::-1], image.channels), np.float32)
    image.pixels.foreach_get(pixels.ravel())
    return pixels if image.channels != 3 else np.pad(pixels, [(0, 0), (0, 0), (0, 1)], constant_values=1)


def _fill_plain_pixels(colors: FloatArray, layout: UVLayout, max_sample_count: int) -> None:
    """Blend the median of (N, 4) `colors` into the caps, and into the NaN rows of materials without this texture."""
    is_missing = np.isnan(colors[:, 0])
    is_sample = layout.is_exposed & ~is_missing
    samples = np.flatnonzero(is_sample if is_sample.any() else ~is_missing)
    median = np.median(colors[samples[:: 1 + len(samples) // max_sample_count]], axis=0)
    colors[is_missing] = median
    caps = np.flatnonzero(layout.cap_weights)
    colors[caps] += layout.cap_weights[caps, None] * (median - colors[caps])


def _pack_as_jpeg(image: Any, quality: int) -> None:
    """Pack a generated image as JPEG. `Image.pack` encodes only PNG and EXR."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "baked.jpg")
        image.file_format = "JPEG"
        image.save(filepath=str(path), quality=quality)
        data = path.read_bytes()
    image.pack(data=data, data_len=len(data))
    image.filepath_raw = f"//textures/{bpy.path.clean_name(image.name)}.jpg"
    image.source = "FILE"


def _compute_block_means(layout: UVLayout, colors: FloatArray, block_size: int) -> FloatArray:
    """Return (B, 4) the mean color in each square block, with the pixels that are not exposed counted as 0."""
    rows, columns = np.divmod(layout.pixels, layout.size[0])
    blocks = rows // block_size * (layout.size[0] // block_size + 1) + columns // block_size
    sums = np.stack([np.bincount(blocks, channel * layout.is_exposed) for channel in colors.T], 1)
    return (sums / block_size**2).astype(np.float32)


def _sample_atlas(pixels: FloatArray, texture: ImageTexture, atlas: Atlas, texels: np.ndarray) -> FloatArray:
    """Return the colors at these rows of `atlas`. A normal map is rotated into the atlas's tangent space."""
    colors = _sample_texture(pixels, texture, atlas.uvs[texels])
    if texture.is_normal_map:
        tangent_xy = (colors[:, :2] - 0.5) * texture.normal_channel_signs
        tangent_xy = np.einsum("nij,nj->ni", atlas.tangent_rotations[texels], tangent_xy)
        colors[:, :2] = tangent_xy * texture.normal_channel_signs / TANGENT_ROTATION_SCALE + 0.5
    return colors


def _sample_texture(pixels: FloatArray, texture: ImageTexture, uvs: FloatArray) -> FloatArray:
    """Sample (N, channels) colors at UVs (N, 2) with the node's mapping, interpolation and extension."""
    size = np.array(pixels.shape[1::-1], np.int64)
    extension = texture.node.extension
    coordinates = (uvs @ texture.mapping[:2, :2].T + texture.mapping[:2, 3]) * size - 0.5
    lower = np.floor(coordinates)
    fractions = (coordinates - lower).astype(np.float32)
    fractions = fractions.round() if texture.node.interpolation == "Closest" else fractions
    texels = np.stack([lower, lower + 1]).astype(np.int64)
    weights = np.stack([1 - fractions, fractions]) * (extension != "CLIP" or (texels >= 0) & (texels < size))
    if extension == "MIRROR":
        texels = np.minimum(texels % (2 * size), (-1 - texels) % (2 * size))
    texels = texels % size if extension == "REPEAT" else texels.clip(0, size - 1)
    colors = pixels.reshape(size.prod(), -1).take(texels[:, None, :, 1] * size[0] + texels[None, :, :, 0], 0)
    return np.einsum("yxn,yxnc->nc", weights[:, None, :, 1] * weights[None, :, :, 0], colors)
