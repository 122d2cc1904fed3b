"""Conversion of a compressed document to one that Blender's importer reads without native decoders."""

from .accessors import TRIANGLE_STRIP, AccessorReader, AccessorWriter
from .compression import DRACO_EXTENSION, decode_view, replace_view_data
from .document import MESHOPT_EXTENSIONS, GltfDocument, get_extension, remove_extension


def is_compressed(document: GltfDocument) -> bool:
    """Return whether the document declares Draco or meshopt compression."""
    return any(name in document.get_elements("extensionsUsed") for name in (DRACO_EXTENSION, *MESHOPT_EXTENSIONS))


def decompress_document(document: GltfDocument) -> None:
    """Replace all Draco and meshopt data by plain accessors and views."""
    for view_index in range(len(document.view_data)):
        replace_view_data(document, view_index, decode_view(document, view_index))
    reader = AccessorReader(document)
    writer = AccessorWriter(document)
    for primitive in document.iterate_primitives():
        if get_extension(primitive, DRACO_EXTENSION):
            primitive.update(writer.add_primitive(reader.read_primitive(primitive)))
            if primitive.get("mode") == TRIANGLE_STRIP:  # The decoder returns a triangle list.
                del primitive["mode"]
            remove_extension(primitive, DRACO_EXTENSION)
    document.remove_extension_declaration(DRACO_EXTENSION)
