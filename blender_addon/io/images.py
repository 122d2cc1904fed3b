"""Relinking, packing and unpacking of a model's texture images."""

import hashlib
import tempfile
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

import bpy
from bpy.types import Image

TEXTURE_DIRECTORY_NAME = "textures"  # beside a USD file
_DIGEST_LENGTH = 12  # hexadecimal digits in an unpacked image's file name


def get_image_path(image: Image) -> Path:
    """Return the absolute path of an image's file."""
    return Path(bpy.path.abspath(image.filepath, library=image.library))


def get_external_images() -> list[Image]:
    """Return the local images that refer to a file and are not packed."""
    return [
        image
        for image in bpy.data.images
        if image.source == "FILE" and image.filepath and not image.packed_file and not image.library
    ]


def relink_missing_images(model_directory: Path, sidecar_paths: list[Path], notes: list[str]) -> None:
    """Search `model_directory` and `sidecar_paths` for each missing image, and note each that is not found."""
    for image in get_external_images():
        path = get_image_path(image)
        if path.is_file():
            continue
        namesakes = {file for file in sidecar_paths if file.name == PureWindowsPath(path).name and file.is_file()}
        if found_path := namesakes.pop() if len(namesakes) == 1 else find_moved_image(path, model_directory):
            image.filepath = str(found_path)
        else:
            notes.append(f'The texture "{PureWindowsPath(path).name or image.name}" is missing.')


def find_moved_image(path: Path, model_directory: Path) -> Path | None:
    """Return the file in `model_directory` that an absolute `path` of a missing image stands for, if there is one.

    A stored path may come from another machine, so each of its suffixes is tried, longest first, ignoring case.
    """
    components = PureWindowsPath(path).parts[1:]
    for start in range(len(components)):
        candidate = Path(bpy.path.resolve_ncase(str(model_directory.joinpath(*components[start:]))))
        if candidate.is_file():
            return candidate
    return None


def pack_external_images() -> None:
    """Pack each external image whose file exists."""
    for image in get_external_images():
        if get_image_path(image).is_file():
            image.pack()


@contextmanager
def unpack_images_with_hashed_names() -> Generator[list[Path]]:
    """Move all images to temporary files whose names include a content digest, and yield their paths.

    All USD files in a directory share its textures/, where one model's wood.png must not replace another's.
    """
    pack_external_images()
    with tempfile.TemporaryDirectory(dir=bpy.app.tempdir) as directory:
        for image in bpy.data.images:
            if image.source == "FILE" and image.packed_file and not image.library:
                data = image.packed_file.data
                stem = _parse_image_path(image).stem
                path = Path(directory, format_hashed_name(stem, get_image_extension(image), data))
                path.write_bytes(data)
                image.unpack(method="REMOVE")
                image.filepath = str(path)
        yield list(Path(directory).iterdir())


def get_image_extension(image: Image) -> str:
    """Return the file extension of an image, which may exist only as packed data."""
    if image.filepath:
        return _parse_image_path(image).suffix
    return {"JPEG": ".jpg", "OPEN_EXR": ".exr"}.get(image.file_format, ".png")


def format_hashed_name(stem: str, extension: str, data: bytes) -> str:
    """Return a file name that includes a digest of the file's `data`."""
    digest_suffix = f"_{hashlib.sha256(data).hexdigest()[:_DIGEST_LENGTH]}"
    stem = bpy.path.clean_name(stem).removesuffix(digest_suffix)  # an earlier conversion may have added it
    return f"{stem}{digest_suffix}{extension}"


def _parse_image_path(image: Image) -> PureWindowsPath:
    """Return the image's path or else its name, without Blender's "//" prefix, which would parse as a network drive."""
    return PureWindowsPath(image.filepath.removeprefix("//") or image.name)
