"""Build and validate the add-on's zip, which contains the core, its weights and its dependencies."""

import argparse
import base64
import hashlib
import importlib.util
import json
import platform
import subprocess
import sys
import tempfile
import tomllib
from dataclasses import dataclass
from importlib.metadata import PathDistribution
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile
from zipfile import Path as ZipPath

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from progrip_core import __version__

ROOT = Path(__file__).parent
BUNDLED_WITH_BLENDER = {"bpy", "numpy", "charset-normalizer"}
WINDOWS_ONLY_PINS = ["colorama==0.4.6"]  # absent from requirements.lock, which is resolved on Linux
DEFAULT_TORCH_INDEX = "https://download.pytorch.org/whl/cpu"  # Elsewhere, torch for Linux needs gigabytes of CUDA.


@dataclass(frozen=True)
class TargetPlatform:
    """An operating system and architecture to build for."""

    name: str  # in Blender's manifest
    system: str  # platform.system()
    machine: str  # platform.machine()
    sys_platform: str  # sys.platform
    wheel_tags: tuple[str, ...]


@dataclass(frozen=True)
class TargetPython:
    """A Python version that some Blender releases bundle."""

    version: str
    min_numpy_version: str  # among those releases
    blender_version_max: str | None = None  # exclusive: the first release with a newer Python
    pin_overrides: tuple[str, ...] = ()  # for locked versions that need a newer Python or numpy


Target = tuple[TargetPlatform, TargetPython]

MANYLINUX_TAGS = ("manylinux2014_x86_64", *(f"manylinux_2_{glibc}_x86_64" for glibc in range(17, 29)))
TARGET_PLATFORMS = [
    TargetPlatform("linux-x64", "Linux", "x86_64", "linux", MANYLINUX_TAGS),
    TargetPlatform("windows-x64", "Windows", "AMD64", "win32", ("win_amd64",)),
    TargetPlatform("macos-arm64", "Darwin", "arm64", "darwin", ("macosx_14_0_arm64",)),
]
TARGET_PYTHONS = [
    TargetPython("3.11", "1.24.3", "5.1.0", ("networkx==3.6.1", "scipy==1.15.3", "tifffile==2026.3.3")),
    TargetPython("3.13", "2.2.0"),
]


class BuildError(Exception):
    """A zip cannot be built."""


def main() -> None:
    """Build the requested zips, and exit with an error that lists those that failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="the output directory (default: dist)")
    selection = parser.add_mutually_exclusive_group()
    selection.add_argument("--all", action="store_true", help="for three systems and two Pythons, and the small zip")
    selection.add_argument("--small", action="store_true", help="only the zip for users who provide their own Python")
    parser.add_argument(
        "--torch-index", default=DEFAULT_TORCH_INDEX, metavar="URL", help="for torch on Linux (default: %(default)s)"
    )
    arguments = parser.parse_args()
    all_targets = [(target_platform, python) for target_platform in TARGET_PLATFORMS for python in TARGET_PYTHONS]
    targets: list[Target | None]
    if arguments.small:
        targets = [None]
    elif arguments.all:
        targets = [*all_targets, None]
    else:
        targets = [target for target in all_targets if _matches_host(*target)]
    if not targets:
        sys.exit("No Blender has this system and Python. Use --all or --small")
    failures = []
    for target in targets:
        try:
            zip_path = build_zip(arguments.out, target, arguments.torch_index)
            print(f"{zip_path} ({zip_path.stat().st_size / 1e6:.0f} MB)", flush=True)
        except BuildError as error:
            failures.append(f"Not built: {_format_zip_name(target)}. {error}")
    sys.exit("\n".join(failures) or None)


def build_zip(output_directory: Path, target: Target | None, torch_index: str = DEFAULT_TORCH_INDEX) -> Path:
    """Build and validate one zip. With no target, it is the small zip, which omits the core's dependencies."""
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output_directory) as temporary_name:
        scratch_directory = Path(temporary_name)
        wheels = [build_core_wheel(scratch_directory)]
        manifest_fields: dict[str, Any] = {"version": __version__}
        if target:
            target_platform, python = target
            project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
            wheels += download_wheels(project["dependencies"], target_platform, python, scratch_directory, torch_index)
            manifest_fields["platforms"] = [target_platform.name]
            if python.blender_version_max:
                manifest_fields["blender_version_max"] = python.blender_version_max
        else:  # `blender -c progrip` draws its progress bar in Blender's own Python
            wheels += download_wheels(["tqdm"], TARGET_PLATFORMS[0], TARGET_PYTHONS[0], scratch_directory, torch_index)
        manifest_fields["wheels"] = [f"./wheels/{wheel.name}" for wheel in wheels]
        manifest_prefix = "".join(f"{name} = {json.dumps(value)}\n" for name, value in manifest_fields.items())
        files = _read_source_files(ROOT / "blender_addon") | {"LICENSE": (ROOT / "LICENSE").read_bytes()}
        files["blender_manifest.toml"] = manifest_prefix.encode() + files["blender_manifest.toml"]
        zip_path = scratch_directory / _format_zip_name(target)
        _write_zip(zip_path, files, wheels)
        validate_zip(zip_path)
        return zip_path.replace(output_directory / zip_path.name)


def build_core_wheel(output_directory: Path) -> Path:
    """Build the core's wheel. Its version includes a content hash, since Blender unpacks each version only once."""
    files = {f"progrip_core/{name}": data for name, data in _read_source_files(ROOT / "progrip_core").items()}
    version = f"{__version__}+h{hashlib.sha256(b''.join(files.values())).hexdigest()[:8]}"
    dist_info = f"progrip_core-{version}.dist-info"
    files[f"{dist_info}/METADATA"] = f"Metadata-Version: 2.1\nName: progrip-core\nVersion: {version}\n".encode()
    files[f"{dist_info}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: progrip\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    digests = {name: base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode() for name, data in files.items()}
    record = "".join(f"{name},sha256={digests[name].rstrip('=')},{len(data)}\n" for name, data in files.items())
    files[f"{dist_info}/RECORD"] = f"{record}{dist_info}/RECORD,,\n".encode()
    wheel_path = output_directory / f"progrip_core-{version}-py3-none-any.whl"
    _write_zip(wheel_path, files, wheels=[])
    return wheel_path


def download_wheels(
    requirements: list[str],
    target_platform: TargetPlatform,
    python: TargetPython,
    output_directory: Path,
    torch_index: str,
) -> list[Path]:
    """Download the locked wheels of `requirements` and their dependencies.

    Dependencies are resolved here, because pip evaluates environment markers for the host and not for the target.
    Only torch for Linux is also looked up in `torch_index`.
    """
    locked_pins = [line for line in (ROOT / "requirements.lock").read_text("utf-8").splitlines() if "==" in line]
    pins: dict[str, str] = {
        canonicalize_name(Requirement(pin).name): pin
        for pin in (*WINDOWS_ONLY_PINS, *locked_pins, *python.pin_overrides)
    }
    is_linux = target_platform.system == "Linux"
    if is_linux:
        pins["torch"] += "+cpu"
    command = [sys.executable, "-m", "pip", "download", "-qq", "--no-deps", "--only-binary=:all:"]
    command += [f"--dest={output_directory}", f"--python-version={python.version}"]
    command += [f"--platform={tag}" for tag in target_platform.wheel_tags]
    wheels: dict[str, Path] = {}
    while unmet := sorted(find_unmet_requirements(requirements, list(wheels.values()), target_platform, python)):
        if conflicts := [name for name in unmet if name in wheels or name not in pins or name in BUNDLED_WITH_BLENDER]:
            raise BuildError(f"requirements.lock or Blender has no compatible version of {', '.join(conflicts)}")
        index_options = []
        if is_linux and "torch" in unmet:
            unmet = ["torch"]
            index_options = [f"--extra-index-url={torch_index}"]
        requested = [pins[name] for name in unmet]
        if subprocess.run([*command, *index_options, *requested], check=False).returncode:
            hint = (
                f" from {torch_index}. Check the connection, or pass a mirror as --torch-index" if index_options else ""
            )
            raise BuildError(f"pip could not download {', '.join(requested)}{hint}")
        downloaded = {parse_wheel_filename(wheel.name)[0]: wheel for wheel in output_directory.glob("*.whl")}
        wheels |= {name: downloaded[canonicalize_name(name)] for name in unmet}
    return list(wheels.values())


def find_unmet_requirements(
    requirements: list[str], wheels: list[Path], target_platform: TargetPlatform, python: TargetPython
) -> set[str]:
    """Return the packages that `requirements` or `wheels` need on the target, and no wheel or Blender provides."""
    versions = {"numpy": python.min_numpy_version}
    all_requirements = list(requirements)
    for wheel in wheels:
        with ZipFile(wheel) as archive:
            dist_info: Any = next(path for path in ZipPath(archive).iterdir() if path.name.endswith(".dist-info"))
            distribution = PathDistribution(dist_info)
            versions[canonicalize_name(distribution.name)] = distribution.version
            all_requirements += distribution.requires or []
    environment = {
        "platform_system": target_platform.system,
        "platform_machine": target_platform.machine,
        "sys_platform": target_platform.sys_platform,
        "os_name": "nt" if target_platform.system == "Windows" else "posix",
        "python_version": python.version,
        "python_full_version": f"{python.version}.0",
        "extra": "",
    }
    unmet: set[str] = set()
    for requirement in map(Requirement, all_requirements):
        name = canonicalize_name(requirement.name)
        is_met = versions[name] in requirement.specifier if name in versions else name in BUNDLED_WITH_BLENDER
        if not is_met and (not requirement.marker or requirement.marker.evaluate(environment)):
            unmet.add(name)
    return unmet


def validate_zip(path: Path) -> None:
    """Run Blender's extension validator, and raise BuildError if it rejects the zip."""
    bpy_spec = importlib.util.find_spec("bpy")
    assert bpy_spec and bpy_spec.origin, "the validator is in the bpy wheel: run this with .venv/bin/python"
    validator = next(Path(bpy_spec.origin).parent.glob("*/scripts/addons_core/bl_pkg/cli/blender_ext.py"))
    process = subprocess.run([sys.executable, validator, "validate", path], capture_output=True, text=True, check=False)
    if process.returncode:
        raise BuildError(f"Blender's validator rejected {path.name}: {process.stdout}{process.stderr}")


def _read_source_files(directory: Path) -> dict[str, bytes]:
    paths = (path for path in sorted(directory.rglob("*")) if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def _write_zip(path: Path, files: dict[str, bytes], wheels: list[Path]) -> None:
    with ZipFile(path, "w", ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
        for wheel in wheels:
            archive.write(wheel, f"wheels/{wheel.name}", ZIP_STORED)


def _format_zip_name(target: Target | None) -> str:
    variant = f"{target[0].name}-py{target[1].version}" if target else "small"
    return f"progrip-{__version__}-{variant}.zip"


def _matches_host(target_platform: TargetPlatform, python: TargetPython) -> bool:
    host = (platform.system(), platform.machine(), f"{sys.version_info.major}.{sys.version_info.minor}")
    return host == (target_platform.system, target_platform.machine, python.version)


if __name__ == "__main__":
    main()
