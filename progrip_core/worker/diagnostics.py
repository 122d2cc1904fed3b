"""The checks of the worker's Python environment that "Check Setup" runs. Each failure names its remedy."""

import importlib
import platform
import sys

from progrip_core.errors import ProgripError
from progrip_core.settings import Settings

# Import names and their distribution names. The self-contained zip bundles these and their dependencies.
REQUIRED_LIBRARIES = {
    "scipy": "scipy",
    "igl": "libigl",
    "skimage": "scikit-image",
    "fast_simplification": "fast-simplification",
    "manifold3d": "manifold3d",
    "safetensors": "safetensors",
    "torch": "torch",
}
VISUAL_CPP_REMEDY = (
    "It needs the Microsoft Visual C++ Redistributable: run vc_redist.x64.exe from Microsoft's website, and restart "
    "Blender"
)
# ERROR_MOD_NOT_FOUND if the runtime is missing; ERROR_PROC_NOT_FOUND and ERROR_DLL_INIT_FAILED if it is too old.
_DLL_LOAD_ERROR_CODES = (126, 127, 1114)


def is_windows_load_error(error: Exception) -> bool:
    """Return whether Windows could not load a DLL: torch raises OSError, and an extension module ImportError."""
    is_import_failure = isinstance(error, ImportError) and "DLL load failed" in str(error)
    return is_import_failure or getattr(error, "winerror", None) in _DLL_LOAD_ERROR_CODES


def run_diagnostics(settings: Settings) -> list[tuple[bool, str]]:
    """Check the libraries, the device and the weights. Returns whether each check passed, and its message."""
    findings = [(True, f"Python {platform.python_version()} at {sys.executable}")]
    missing_packages = []
    for module, package in REQUIRED_LIBRARIES.items():
        try:
            importlib.import_module(module)
        except ModuleNotFoundError:
            missing_packages.append(package)
        except (ImportError, OSError) as error:
            remedy = VISUAL_CPP_REMEDY if is_windows_load_error(error) else "Install it again"
            return [*findings, (False, f"{package} is installed but does not load ({error}). {remedy}")]
    if missing_packages:
        remedy = (
            f"Install ProGRIP's full zip, or choose a Python after running: pip install {' '.join(missing_packages)}"
        )
        return [*findings, (False, f"This Python lacks {', '.join(missing_packages)}. {remedy}")]
    return [*findings, *_check_network(settings)]


def _check_network(settings: Settings) -> list[tuple[bool, str]]:
    import torch

    try:
        if settings.device:
            torch.ones(1, device=settings.device).sum().item()
    except (AssertionError, RuntimeError):  # AssertionError: torch was built without the device.
        remedy = "Set Device to Automatic, or choose another Python whose torch supports it"
        return [(False, f"torch {torch.__version__} cannot use {settings.device}. {remedy}")]
    findings = [(True, f"torch {torch.__version__} and the other libraries load")]

    from progrip_core.models import weights

    try:
        model = weights.load_model(settings.weights, settings.device)
    except ProgripError as error:
        remedy = "Clear Weights to use the shipped ones" if settings.weights else "Install ProGRIP again"
        return [*findings, (False, f"{str(error).rstrip('.')}. {remedy}")]
    return [*findings, (True, f"The weights load, and the network runs on {next(model.parameters()).device}")]
