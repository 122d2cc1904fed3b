"""The `progrip` command, which is also `blender -c progrip`: the core's commands, `convert`, and Blender's importers.

bpy and the other large libraries are imported only when a command runs, so that `--help` is instant.
"""

import argparse
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from progrip_core import cli as core_cli
from progrip_core.cli import add_network_arguments, parse_count, parse_number, parse_seconds
from progrip_core.errors import ProgripError
from progrip_core.languages.registry import DEFAULT_LANGUAGE, IMAGE_LANGUAGES
from progrip_core.settings import FindMode, GeometryMode, Settings

from .batch.job import ConversionConfig
from .io.formats import OUTPUT_FORMATS
from .options import BuildOptions

if TYPE_CHECKING:
    from progrip_core.geometry.mesh import Mesh

DEFAULT_TIMEOUT_SECONDS = 1800.0


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code as `progrip_core.cli.main` defines it."""
    convert_command = ("convert", "convert files, directories or patterns, without a window", _build_convert_command)
    return core_cli.main(argv, [convert_command], read_with_blender if _is_blender_available() else None)


def read_with_blender(path: Path) -> "Mesh":
    """Read a file with Blender's importers. This redirects stdout and stderr, so it runs in worker processes only.

    The dataset cache key, and through it each fine-tuning checkpoint, includes this function's name: do not rename it.
    """
    if "bpy" not in sys.modules:  # A parent that imported bpy passes on a sys.path whose scripts shadow the wheel.
        sys.path[:] = [directory for directory in sys.path if not Path(directory, "bpy", "__init__.py").exists()]
    from .io.importers import read_visible_triangles

    return read_visible_triangles(path)


def _is_blender_available() -> bool:
    """Return False on the platforms and Python versions for which bpy has no wheel."""
    if "bpy" in sys.modules:
        return sys.modules["bpy"] is not None
    return find_spec("bpy") is not None


def _build_convert_command(parser: argparse.ArgumentParser) -> None:
    parser.description = "Write DIR/NAME.FORMAT and DIR/NAME.progrip for each input, and DIR/report.json."
    parser.set_defaults(run=_run_convert)
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="a file, directory, or pattern such as '**/*.obj'")
    core_cli.add_language_argument(parser)
    add_network_arguments(parser)

    add = parser.add_argument_group("output").add_argument
    add("--out", required=True, type=Path, metavar="DIR", help="the directory for the results")
    add("--format", choices=OUTPUT_FORMATS, default="blend", type=str.lower, help="default: %(default)s")
    add("--uvs", choices=["keep", "share", "separate"], default=BuildOptions.uvs,
        help="for copies whose UVs or colors differ: link them and keep each appearance, give all the first one's "
        "appearance, or do not link them (default: %(default)s)")  # fmt: skip
    add("--flip-mirrored", action="store_true", help="put mirrored copies on a second mesh, with a positive scale")
    add("--points", action="store_true", help="instance copies on points, for tens of thousands of them")
    add("--max-triangles", type=parse_count, metavar="N",
        help="decimate the parts until each model shows at most N triangles, and bake its textures")  # fmt: skip
    add("--preview", action="store_true", help="also write DIR/preview.html, with pictures before and after")

    add = parser.add_argument_group("finding parts").add_argument
    add("--geometry", choices=get_args(GeometryMode), default=Settings.geometry,
        help="the artist's own faces, or closed parts from the network (default: %(default)s)")  # fmt: skip
    add("--find", choices=get_args(FindMode), default=Settings.find, help="loose: only disconnected copies")
    add("--no-refine", action="store_true", help="show the network's own program, not fitted or verified")
    add("--tolerance", type=_parse_percent, default=Settings.tolerance, metavar="PERCENT",
        help="how far a point may move, of the longest side (default: chosen for each mesh, 0.1 to 1)")  # fmt: skip
    add("--smallest-part", type=_parse_percent, default=Settings.smallest_part, metavar="PERCENT",
        help="do not link smaller repeats")  # fmt: skip
    add("--granularity", type=_parse_granularity, default=Settings.granularity, metavar="0..1",
        help="on a fused mesh: from a few large parts to many small ones (default: %(default)s)")  # fmt: skip
    add("--cap", action=argparse.BooleanOptionalAction, default=Settings.cap,
        help="close the cuts in a fused mesh, so that each part is a solid (default: on)")  # fmt: skip
    add("--no-link", action="store_true", help="only split into whole objects, which moves nothing")
    add("--stretch", action="store_true", help="also link copies that are stretched")
    add("--flip-inside-out", action="store_true", dest="inside_out", default=Settings.inside_out,
        help="also link copies whose faces point inward, which flips them and fills cavities")  # fmt: skip
    add("--keep-inside-out", action="store_false", dest="inside_out", default=Settings.inside_out,
        help="do not link or flip those copies (the default)")  # fmt: skip
    add("--part-faces", type=parse_count, default=Settings.part_faces, metavar="N",
        help="maximum number of triangles in an implicit part (default: %(default)s)")  # fmt: skip

    add = parser.add_argument_group("running").add_argument
    add("--jobs", type=parse_count, metavar="N", help="files at a time (default: one per core, up to 8; 0: no limit)")
    add("--scheduler", metavar="ADDRESS", help="run on this Dask cluster, which must see the same files")
    add("--timeout", type=parse_seconds, default=DEFAULT_TIMEOUT_SECONDS, metavar="SECONDS",
        help="for one file (default: %(default)g)")  # fmt: skip
    add("--force", action="store_true", help="also convert what is up to date")


def _parse_percent(text: str) -> float:
    return parse_number(text.removesuffix("%"), 0, 100, "percentage points")


def _parse_granularity(text: str) -> float:
    return parse_number(text, 0, 1, "granularity units")


def _run_convert(arguments: argparse.Namespace) -> int:
    reads_images = arguments.language in IMAGE_LANGUAGES
    if arguments.language != DEFAULT_LANGUAGE:
        options = ["inputs", "no_refine", "jobs", "scheduler", "timeout", "force"]
        core_cli.reject_other_options(arguments, *options, *([] if reads_images else ["format"]))
    if not (arguments.scheduler or _is_blender_available()):
        raise ProgripError("convert needs the bpy package, which has wheels for Python 3.11 and 3.13")

    from progrip_core.validation import validate_settings

    from .batch.runner import convert_batch

    if arguments.weights and not arguments.weights.is_file():
        raise ProgripError(f"There is no weights file at {arguments.weights}")
    settings = Settings(
        geometry=arguments.geometry,
        find=arguments.find,
        refine=not arguments.no_refine,
        tolerance=arguments.tolerance,
        smallest_part=arguments.smallest_part,
        granularity=arguments.granularity,
        stretch=arguments.stretch,
        inside_out=arguments.inside_out,
        cap=arguments.cap,
        link=not arguments.no_link,
        part_faces=arguments.part_faces,
        weights=arguments.weights and str(arguments.weights.resolve()),
        device=arguments.device,
    )
    validate_settings(settings)
    build_options = BuildOptions(uvs=arguments.uvs, flip_mirrored=arguments.flip_mirrored, points=arguments.points)
    failure_count = convert_batch(
        arguments.inputs,
        arguments.out,
        ConversionConfig(
            settings,
            build_options,
            "png" if reads_images else arguments.format,
            arguments.preview,
            arguments.max_triangles,
            arguments.language,
        ),
        process_count=arguments.jobs,
        scheduler_address=arguments.scheduler,
        timeout=arguments.timeout,
        force=arguments.force,
    )
    return int(failure_count > 0)
