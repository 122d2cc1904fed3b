"""Conversion of a glTF file to GLB by editing its document, so that only the converted meshes change."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import bpy
from bpy.types import Collection

from progrip_core.errors import ProgripError

from ...formatting import describe_growth
from ..georeference import Y_UP_TO_Z_UP, add_scene_origin
from ..result_instances import has_implicit_parts
from .accessors import INDEX_TARGET, AccessorWriter, AttributeFormat
from .compression import DRACO_EXTENSION, encode_view
from .config import DEFAULT_CONFIG, GltfConfig
from .document import MESHOPT_EXTENSIONS, GltfDocument, get_extension, write_glb
from .instances import collect_node_instances
from .materials import MaterialMapper, embed_images
from .part_meshes import PartMeshWriter
from .proxy import ProxyDocument
from .pruning import (
    find_pinned_elements,
    find_unreferenced_elements,
    prune_document,
    validate_references,
)
from .selection import select_convertible_nodes
from .splicing import MeshSplicer


class GltfEditor:
    """One glTF file on its way through a conversion.

    Call `import_meshes`, build a result, and call `write_result`. If no mesh is convertible, call `write_document`.

    Attributes:
        sidecar_paths: The other files that the document refers to.
    """

    def __init__(
        self, path: Path, document: GltfDocument, notes: list[str], config: GltfConfig = DEFAULT_CONFIG
    ) -> None:
        """Edit `document`, which was read from `path` and has passed validation.

        Raises:
            ProgripError: If it has an invalid reference.
        """
        self._path = path
        self._document = document
        self._notes = notes
        self._config = config
        self._materials = MaterialMapper(document)
        self.sidecar_paths = document.get_external_paths(path.parent)
        try:
            self.sidecar_paths += embed_images(document, path.parent, notes)
            validate_references(document)
            self._pinned = find_pinned_elements(document)
            self._unreferenced = find_unreferenced_elements(document)
            scene_nodes, reasons = select_convertible_nodes(document)
            self._proxy = ProxyDocument(document, scene_nodes, self._materials, self._pinned["materials"], config)
        except (LookupError, TypeError, ValueError) as error:
            raise ProgripError(f"The file is damaged, or is not valid glTF ({error})") from error
        notes += [f"Left unchanged: {reason}." for reason in reasons]

    @property
    def has_convertible_meshes(self) -> bool:
        """Whether the default scene has triangles that can be searched for parts."""
        return bool(self._proxy.meshes)

    def import_meshes(self, import_file: Callable[[Path], object]) -> list[Path]:
        """Load the convertible meshes, with a function that replaces Blender's scene by a GLB file.

        Returns:
            `sidecar_paths`.
        """
        if not self.has_convertible_meshes:
            return self.sidecar_paths
        with tempfile.TemporaryDirectory() as directory:
            proxy_path = Path(directory, f"{self._path.stem}.glb")
            write_glb(self._proxy.document, proxy_path)
            import_file(proxy_path)
        self._proxy.complete_import()
        add_scene_origin(bpy.context.scene, Y_UP_TO_Z_UP @ self._proxy.origin)
        return self.sidecar_paths

    def write_result(self, context: Any, result: Collection, shares_uvs: bool, path: Path) -> None:
        """Write the document with the parts of `result` in place of the meshes that they were found in.

        Args:
            context: Blender's context.
            result: The result that was built from the imported meshes.
            shares_uvs: Whether it was built with `BuildOptions.uvs` set to "share".
            path: The GLB file to write.
        """
        document = self._document
        node_count = len(document.get_elements("nodes"))
        accessor_count = len(document.get_elements("accessors"))
        draco_count = _count_draco_primitives(document)
        is_quantized = _is_quantized(document)
        writer = AccessorWriter(document)
        mesh_writer = PartMeshWriter(context.evaluated_depsgraph_get(), self._proxy, self._materials, shares_uvs)
        node_instances = collect_node_instances(result)
        MeshSplicer(document, self._proxy, shares_uvs, self._config).replace_meshes(
            node_instances,
            lambda instances: mesh_writer.write_primitives(writer, instances, self._config.sharing),
        )
        has_new_vertices = len(document.root["accessors"]) > accessor_count
        pinned_count = prune_document(document, self._unreferenced, self._pinned)
        _compress_views(document)

        is_decompressed = _count_draco_primitives(document) < draco_count
        new_node_count = len(document.root["nodes"]) - node_count
        causes = {
            f"baked images ({self._materials.baked_image_bytes:,} bytes)": self._materials.baked_image_bytes,
            "the meshes of implicit parts": has_implicit_parts(node_instances),
            "parts stored without Draco compression, which is lossy": has_new_vertices and is_decompressed,
            "parts stored as floats instead of quantized integers": has_new_vertices and is_quantized,
            "source data kept because an extension may refer to it": pinned_count,
            f"the nodes of the parts ({new_node_count:,}), and their meshes and caps": new_node_count,
        }
        self.write_document(path, causes)

    def write_document(self, path: Path, growth_causes: Mapping[str, int] | None = None) -> None:
        """Write the document as a GLB file. If that is larger than the input, add a note with `growth_causes`."""
        try:
            write_glb(self._document, path)
        except OSError as error:
            raise ProgripError(f"Cannot write {path.name}: {error.strerror}") from None
        input_bytes = sum(file.stat().st_size for file in {self._path, *self.sidecar_paths} if file.is_file())
        default_cause = "the JSON and padding that embed its data in a GLB"
        self._notes += describe_growth(path.stat().st_size - input_bytes, growth_causes or {}, default_cause)


def _count_draco_primitives(document: GltfDocument) -> int:
    return sum(get_extension(primitive, DRACO_EXTENSION) is not None for primitive in document.iterate_primitives())


def _is_quantized(document: GltfDocument) -> bool:
    """Return whether attributes are stored as integers, or through one of meshopt's quantizing filters."""
    compressions = (get_extension(view, *MESHOPT_EXTENSIONS) or {} for view in document.get_elements("bufferViews"))
    has_filter = any(compression.get("filter", "NONE") != "NONE" for compression in compressions)
    return has_filter or "KHR_mesh_quantization" in document.get_elements("extensionsUsed")


def _compress_views(document: GltfDocument) -> None:
    """If the input used meshopt, compress the vertex and index views that are now stored plain."""
    extension = next((name for name in MESHOPT_EXTENSIONS if name in document.get_elements("extensionsUsed")), None)
    if not extension:
        return
    for accessor in document.get_elements("accessors"):
        view = document.root["bufferViews"][accessor["bufferView"]] if "bufferView" in accessor else {}
        if "target" in view and "extensions" not in view:
            element_bytes = view.get("byteStride") or AttributeFormat.from_accessor(accessor).element_bytes
            encode_view(document, accessor["bufferView"], element_bytes, view["target"] == INDEX_TARGET, extension)
