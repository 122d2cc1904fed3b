"""ProGRIP without Blender: arrays in, a shape program and its meshes out. See docs/reference/python-api.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from progrip_core.api import find_parts, part_meshes
    from progrip_core.errors import ProgripError
    from progrip_core.geometry.mesh import Mesh
    from progrip_core.patterns.detection import detect_patterns
    from progrip_core.pipeline.inference import infer
    from progrip_core.program import Part, Pattern, PatternGroup, Program
    from progrip_core.program_file import load, save
    from progrip_core.result import Result, Source
    from progrip_core.settings import Settings

__version__ = "0.1.0"
__all__ = [
    "Mesh",
    "Part",
    "Pattern",
    "PatternGroup",
    "Program",
    "ProgripError",
    "Result",
    "Settings",
    "Source",
    "detect_patterns",
    "find_parts",
    "infer",
    "load",
    "part_meshes",
    "save",
]


def __getattr__(name: str) -> Any:
    """Import public names lazily, so that Blender and `progrip --help` start without numpy, SciPy or torch."""
    module_names = (
        ("errors", "settings", "result", "program_file", "patterns.detection", "api") if name in __all__ else ()
    )
    for module_name in module_names:
        module = import_module(f".{module_name}", __name__)
        if hasattr(module, name):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
