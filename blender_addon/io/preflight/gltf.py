"""Validation of glTF and GLB files."""

from pathlib import Path

from progrip_core.validation import validate_triangle_count

from ..gltf.accessors import AccessorReader, get_corner_count
from ..gltf.decompression import decompress_document, is_compressed
from ..gltf.document import GltfDocument, get_external_path, read_document, write_glb
from .common import PreflightResult, normalize_text, validate_finite_coordinates
from .gltf_nodes import prepare_document


def validate_gltf(path: Path, copy_path: Path) -> PreflightResult:
    """Check a glTF or GLB file's length, triangle count, buffers and coordinates.

    If Blender would reject or misread the file, a GLB that it reads correctly is written beside `copy_path`.
    """
    document = read_document(path)
    primitives = [primitive for primitive in document.iterate_primitives() if "POSITION" in primitive["attributes"]]
    corner_count = sum(get_corner_count(document, primitive) for primitive in primitives)
    accessor_counts = [accessor["count"] for accessor in document.get_elements("accessors")]
    validate_triangle_count(max([corner_count, *accessor_counts]) // 3)

    result = PreflightResult(path, sidecar_paths=document.get_external_paths(path.parent))
    needs_copy = is_compressed(document) or document.has_restored_integers or not _is_plain_text_or_glb(path)
    if is_compressed(document):
        decompress_document(document)
    reader = AccessorReader(document)
    for accessor_index in {primitive["attributes"]["POSITION"] for primitive in primitives}:
        validate_finite_coordinates(reader.read_accessor(accessor_index).values)
    if prepare_document(document, result) or needs_copy:
        result.path = copy_path.with_suffix(".glb")
        _make_image_paths_absolute(document, path.parent)
        write_glb(document, result.path)
    return result


def _is_plain_text_or_glb(path: Path) -> bool:
    if path.suffix.lower() == ".glb":
        return True
    data = path.read_bytes()
    return data.startswith(b"glTF") or normalize_text(data) == data.replace(b"\r\n", b"\n")


def _make_image_paths_absolute(document: GltfDocument, directory: Path) -> None:
    for image in document.get_elements("images"):
        if image_path := get_external_path(image, directory):
            image["uri"] = image_path.as_posix().replace("%", "%25")
