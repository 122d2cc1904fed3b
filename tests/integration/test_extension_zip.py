"""The zip that build_addon.py makes."""

import os
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest

import build_addon

LINUX, WINDOWS, _ = build_addon.TARGET_PLATFORMS


@pytest.mark.slow
def test_build_zip_once_installed_runs_without_heavy_imports_in_blender(tmp_path):
    zip_path = build_addon.build_zip(tmp_path, None)
    script = Path(__file__).with_name("installed_zip.py")
    process = subprocess.run(
        [sys.executable, script, zip_path], capture_output=True, text=True, check=False, timeout=300
    )
    assert "Max instance count: 6. Loaded in Blender: []" in process.stdout, process.stdout + process.stderr


@pytest.mark.slow
def test_build_core_wheel_includes_the_weights(tmp_path):
    expected = {f"progrip_core/weights/{name}.safetensors" for name in ("progrip", "csg2d", "csg3d", "shapeassembly")}
    assert expected <= set(ZipFile(build_addon.build_core_wheel(tmp_path)).namelist())


@pytest.mark.slow
def test_validate_zip_with_incomplete_manifest_raises(tmp_path):
    with ZipFile(tmp_path / "bad.zip", "w") as archive:
        archive.writestr("blender_manifest.toml", 'id = "progrip"')
    with pytest.raises(build_addon.BuildError, match="validator"):
        build_addon.validate_zip(tmp_path / "bad.zip")


def test_find_unmet_requirements_depends_on_target_platform_and_numpy(tmp_path):
    requirements = ["colorama; platform_system == 'Windows'", "numpy>=1.26", "pytest; extra == 'test'"]
    with ZipFile(wheel := tmp_path / "a-1-py3-none-any.whl", "w") as archive:
        archive.writestr("a-1.dist-info/METADATA", "\nRequires-Dist: ".join(["Name: a\nVersion: 1", *requirements]))
    old_python, new_python = build_addon.TARGET_PYTHONS
    assert build_addon.find_unmet_requirements(["a", "bpy"], [wheel], LINUX, new_python) == set()
    assert build_addon.find_unmet_requirements(["a>1"], [wheel], WINDOWS, old_python) == {"a", "colorama", "numpy"}


def write_wheel(directory, pin, requirement=None):
    name, version = pin.split("==")
    directory.mkdir(parents=True, exist_ok=True)
    with ZipFile(directory / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        metadata += f"Requires-Dist: {requirement}\n" if requirement else ""
        archive.writestr(f"{name}-{version}.dist-info/METADATA", metadata)
        archive.writestr(f"{name}-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
        (directory / "index.html").write_text(f'<a href="{Path(archive.filename).name}"></a>')


@pytest.mark.slow
def test_main_on_linux_without_options_takes_torch_from_default_index(tmp_path, monkeypatch):
    """Two directories stand in for the main index and for PyTorch's, and pip is configured to reach no other."""
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_DISABLE_PIP_VERSION_CHECK", "1")
    monkeypatch.setenv("PIP_INDEX_URL", (tmp_path / "main").as_uri())
    write_wheel(tmp_path / "main" / "sympy", "sympy==1.0")
    write_wheel(tmp_path / "cpu" / "torch", "torch==2.0+cpu", "sympy")

    root = tmp_path / "project"
    for package in ("progrip_core", "blender_addon"):
        (root / package).mkdir(parents=True)
        (root / package / "__init__.py").touch()
    for name in ("LICENSE", "blender_addon/blender_manifest.toml"):
        (root / name).write_bytes((build_addon.ROOT / name).read_bytes())
    (root / "pyproject.toml").write_text('[project]\ndependencies = ["torch"]')
    (root / "requirements.lock").write_text("sympy==1.0\ntorch==2.0")
    monkeypatch.setattr(build_addon, "ROOT", root)
    monkeypatch.setattr(build_addon, "DEFAULT_TORCH_INDEX", (tmp_path / "cpu").as_uri())
    monkeypatch.setattr(build_addon, "_matches_host", lambda *target: target == (LINUX, build_addon.TARGET_PYTHONS[1]))

    monkeypatch.setattr(sys, "argv", ["build_addon.py", "--out", str(tmp_path / "dist")])
    with pytest.raises(SystemExit) as exit_info:
        build_addon.main()
    assert exit_info.value.code is None
    (zip_path,) = (tmp_path / "dist").glob("*-linux-x64-py3.13.zip")
    expected_names = {"wheels/torch-2.0+cpu-py3-none-any.whl", "wheels/sympy-1.0-py3-none-any.whl"}
    assert expected_names <= set(ZipFile(zip_path).namelist())

    sys.argv += ["--torch-index", (tmp_path / "absent").as_uri()]
    with pytest.raises(SystemExit, match=r"torch==2\.0\+cpu from file:.*absent.*--torch-index"):
        build_addon.main()
