"""The images of a document, and its materials on their way to Blender and back."""

import copy
import re
import tempfile
from pathlib import Path
from typing import Any

import bpy

from ..images import find_moved_image
from .document import (
    Bytes,
    GltfDocument,
    JsonObject,
    compute_json_key,
    decode_data_uri,
    get_extension,
    get_external_path,
    remove_extension,
)
from .pruning import find_texture_infos

TRANSFORM_EXTENSION = "KHR_texture_transform"

_MIME_TYPES = {
    "image/png": re.compile(rb"\x89PNG"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
    "image/ktx2": re.compile(rb"\xabKTX 20"),
    "image/avif": re.compile(rb"....ftypavi", re.DOTALL),
    "image/vnd-ms.dds": re.compile(rb"DDS "),
}
_BLENDER_MIME_TYPES = ("image/png", "image/jpeg", "image/webp")
# The extensions whose textures every supported version of Blender imports as plain image nodes.
_IMPORTED_EXTENSIONS = {
    f"KHR_materials_{name}"
    for name in (
        *("clearcoat", "emissive_strength", "ior", "pbrSpecularGlossiness"),
        *("sheen", "specular", "transmission", "unlit", "volume"),
    )
}
_CLAMP_TO_EDGE = 33071
_MAX_NAME_BYTES = 40  # With a suffix, within Blender's limit of 63 bytes.


def embed_images(document: GltfDocument, directory: Path, notes: list[str]) -> list[Path]:
    """Move external images and data URIs to buffer views, and return the files that were read.

    An image that is missing or of an unknown type keeps its URI, and gets a message in `notes`.
    """
    paths = []
    view_indices: dict[bytes, int] = {}
    for image in document.get_elements("images"):
        if "uri" not in image:
            continue
        if path := get_external_path(image, directory):
            if not (found_path := path if path.is_file() else find_moved_image(path, directory)):
                notes.append(f'The texture "{path.name}" is missing.')
                continue
            paths.append(found_path)
            data = found_path.read_bytes()
        else:
            data = decode_data_uri(image["uri"])
        if mime_type := _detect_mime_type(data):
            if data not in view_indices:
                view_indices[data] = document.add_view(data)
            del image["uri"]
            image |= {"bufferView": view_indices[data], "mimeType": mime_type}
        elif path:
            notes.append(f'The texture "{path.name}" is not embedded, since glTF does not support its format.')
    return paths


class MaterialMapper:
    """Copies a document's materials to the document that Blender imports, and adds their baked copies to it."""

    def __init__(self, document: GltfDocument) -> None:
        """Map the materials of `document`, whose images are embedded."""
        self._document = document
        self._proxy_textures: dict[str, int] = {}  # by sampling key
        self._sampling_keys: dict[str, str] = {}  # by the name of the Blender image
        self._baked_images: dict[Any, int] = {}  # by Blender image
        self._element_indices: dict[tuple[str, str], int] = {}
        self._view_indices: dict[bytes, int] = {}

    def is_bakeable(self, material_index: int | None) -> bool:
        """Return whether Blender imports all textures of a material, so that baking can replace them."""
        material = {} if material_index is None else self._document.root["materials"][material_index]
        infos = [owner[key] for owner, key in find_texture_infos(material)]
        imported_count = len(list(find_texture_infos(_copy_imported_properties(material))))
        return imported_count == len(infos) and all(self._find_image(info) is not None for info in infos)

    def create_proxy_material(self, proxy: GltfDocument, material_index: int | None, has_textures: bool) -> JsonObject:
        """Return a material for `proxy`, and add its textures if `has_textures` is set."""
        if material_index is None:
            return {"name": "Default", "doubleSided": True, "pbrMetallicRoughness": {"metallicFactor": 0}}
        material = _copy_imported_properties(self._document.root["materials"][material_index])
        material.setdefault("name", f"Material_{material_index}")
        for owner, key in find_texture_infos(material):
            if has_textures:
                owner[key]["index"] = self._add_proxy_texture(proxy, owner[key])
            else:
                del owner[key]
        return material

    def compute_shading_key(self, material_index: int | None) -> str:
        """Return a key that is equal for materials that differ only in their names and textures."""
        material = {} if material_index is None else copy.deepcopy(self._document.root["materials"][material_index])
        for owner, key in find_texture_infos(material):
            owner[key]["index"] = None
        return compute_json_key(material | {"name": None})

    def add_baked_material(self, material_index: int, imported: Any, material: Any) -> int:
        """Return the index of the glTF material that corresponds to a Blender material.

        Args:
            material_index: The source material.
            imported: The Blender material that was imported for it.
            material: That material, or a copy of it in which some image nodes have baked images.
        """
        baked_images = {}
        for node in imported.node_tree.nodes:
            if node.type == "TEX_IMAGE" and node.image:
                image = material.node_tree.nodes[node.name].image
                if image != node.image:
                    baked_images[self._sampling_keys[node.image.name]] = image
        if not baked_images:
            return material_index
        baked = copy.deepcopy(self._document.root["materials"][material_index])
        baked["name"] = material.name
        for owner, key in find_texture_infos(baked):
            info = owner[key]
            if image := baked_images.get(self._compute_sampling_key(info)):
                info["index"] = self._add_baked_texture(info, image)
                transform = get_extension(info, TRANSFORM_EXTENSION) or {}
                info |= {"texCoord": transform["texCoord"]} if "texCoord" in transform else {}
                remove_extension(info, TRANSFORM_EXTENSION)
        return self._add_unique_element("materials", baked)

    @property
    def baked_image_bytes(self) -> int:
        """The total size of the baked images that were added."""
        return sum(map(len, self._view_indices))

    def _find_image(self, info: JsonObject) -> JsonObject | None:
        """Return the image of a textureInfo in a format that Blender reads."""
        texture = self._document.root["textures"][info["index"]]
        for owner in (texture, *texture.get("extensions", {}).values()):
            image = self._document.root["images"][owner["source"]] if "source" in owner else {}
            if "bufferView" in image and self._get_mime_type(image) in _BLENDER_MIME_TYPES:
                return image
        return None

    def _get_mime_type(self, image: JsonObject) -> str | None:
        return _detect_mime_type(self._document.view_data[image["bufferView"]])

    def _get_sampler(self, info: JsonObject) -> JsonObject:
        texture = self._document.root["textures"][info["index"]]
        return self._document.root["samplers"][texture["sampler"]] if "sampler" in texture else {}

    def _compute_sampling_key(self, info: JsonObject) -> str:
        """Return a key that is equal for textureInfos that give the same color at each point of a surface."""
        transform = get_extension(info, TRANSFORM_EXTENSION)
        return compute_json_key([self._find_image(info), self._get_sampler(info), info.get("texCoord", 0), transform])

    def _add_proxy_texture(self, proxy: GltfDocument, info: JsonObject) -> int:
        key = self._compute_sampling_key(info)
        if key not in self._proxy_textures:
            image = self._find_image(info) or {}
            stem = Path(str(image.get("name", "Image"))).stem.encode(errors="ignore")[:_MAX_NAME_BYTES]
            name = f"{stem.decode(errors='ignore')}_{len(self._proxy_textures)}"
            view_index = proxy.add_view(self._document.view_data[image["bufferView"]])
            proxy_image = {"name": name, "bufferView": view_index, "mimeType": self._get_mime_type(image)}
            texture = {
                "source": proxy.add_element("images", proxy_image),
                "sampler": proxy.add_element("samplers", self._get_sampler(info)),
            }
            self._proxy_textures[key] = proxy.add_element("textures", texture)
            self._sampling_keys[name] = key
        return self._proxy_textures[key]

    def _add_baked_texture(self, info: JsonObject, image: Any) -> int:
        if image not in self._baked_images:
            data = _encode_image(image)
            if data not in self._view_indices:
                self._view_indices[data] = self._document.add_view(data)
            element = {"name": image.name, "bufferView": self._view_indices[data], "mimeType": _detect_mime_type(data)}
            self._baked_images[image] = self._document.add_element("images", element)
        sampler = self._get_sampler(info) | {"wrapS": _CLAMP_TO_EDGE, "wrapT": _CLAMP_TO_EDGE}
        texture = {"source": self._baked_images[image], "sampler": self._add_unique_element("samplers", sampler)}
        return self._add_unique_element("textures", texture)

    def _add_unique_element(self, collection: str, element: JsonObject) -> int:
        key = (collection, compute_json_key(element))
        if key not in self._element_indices:
            self._element_indices[key] = self._document.add_element(collection, element)
        return self._element_indices[key]


def protect_uv_map(material: Any) -> None:
    """Make a Blender material read the UV map in a way that baking cannot replace, so that its faces keep their UVs."""
    nodes = material.node_tree.nodes
    material.node_tree.links.new(nodes.new("ShaderNodeUVMap").outputs[0], nodes.new("ShaderNodeOutputAOV").inputs[0])


def _copy_imported_properties(material: JsonObject) -> JsonObject:
    material = copy.deepcopy(material)
    remove_extension(material, *(material.get("extensions", {}).keys() - _IMPORTED_EXTENSIONS))
    return material


def _detect_mime_type(data: Bytes) -> str | None:
    return next((mime_type for mime_type, signature in _MIME_TYPES.items() if signature.match(data)), None)


def _encode_image(image: Any) -> bytes:
    """Return a baked image as it is packed, or as PNG if that is in a format that glTF lacks."""
    if _detect_mime_type(packed_data := image.packed_file.data):
        return packed_data
    with tempfile.TemporaryDirectory(dir=bpy.app.tempdir) as directory:
        path = Path(directory, "image")
        image.update()  # Loads the pixels, which a change of format would otherwise discard.
        image.file_format = "PNG"
        image.save(filepath=str(path))
        return path.read_bytes()
