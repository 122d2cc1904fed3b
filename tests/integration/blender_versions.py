"""Run tests on the bpy wheels of Blender 4.2, 4.5 and 5.2, the LTS lines. Arguments go to pytest.

The default is every operator. Each wheel gets an environment of its own, without torch, on a Python that uv finds or
downloads. The add-on's worker runs in this Python.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Each Blender's Python, and the numpy that it ships.
BLENDER_VERSIONS = {
    "4.2": ("3.11", ["bpy~=4.2.0", "numpy==1.24.3"]),
    "4.5": ("3.11", ["bpy~=4.5.0", "numpy==1.26.4"]),
    "5.2": ("3.13", ["bpy~=5.2.0"]),
}
LIBRARIES = ["hypothesis", "libigl", "pip", "pytest", "scikit-image", "scipy", "trimesh"]
OPERATOR_TESTS = [
    "tests/addon/editing",
    "tests/addon/operators",
    "tests/addon/test_registration.py",
    "tests/addon/test_worker_client.py",
    "tests/integration/test_extension_zip.py",
]
# After a glTF export the 4.2 wheel crashes as it exits, and at times sooner. So those tests get a process of their own,
# which exits with pytest's code and skips interpreter shutdown.
PYTEST_SELECTIONS = [[*OPERATOR_TESTS, "-k", "not gltf"], [*OPERATOR_TESTS, "-k", "gltf"]]
PYTEST_SCRIPT = "import os, sys, pytest; code = pytest.main(sys.argv[1:]); sys.stdout.flush(); os._exit(code)"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=BLENDER_VERSIONS, action="append", help="one version; may be repeated")
    parser.add_argument("--directory", type=Path, default=ROOT / "build", help="where the environments are kept")
    arguments, pytest_arguments = parser.parse_known_args()
    failed_versions = []
    for version in arguments.only or BLENDER_VERSIONS:
        python_version, packages = BLENDER_VERSIONS[version]
        venv_directory = arguments.directory / f"bpy-{version}"
        python = venv_directory / "bin" / "python"
        if not (venv_directory / "ready").exists():
            venv = ["uv", "venv", "--quiet", "--clear", "--no-project", "--python", python_version, venv_directory]
            install = ["pip", "--python", python, "install", "--quiet", "--no-compile", *packages, *LIBRARIES]
            for command in (venv, install):
                subprocess.run([sys.executable, "-m", *command], check=True)
            (venv_directory / "progrip_blender").symlink_to(ROOT / "blender_addon")
            (venv_directory / "ready").touch()
        print(f"Blender {version}", flush=True)
        environment = os.environ | {
            "PYTHONPATH": f"{ROOT}{os.pathsep}{venv_directory}",
            "PROGRIP_TEST_WORKER": sys.executable,
        }
        commands = [
            [python, "-c", PYTEST_SCRIPT, "-q", *selection]
            for selection in ([pytest_arguments] if pytest_arguments else PYTEST_SELECTIONS)
        ]
        if any([subprocess.run(command, cwd=ROOT, env=environment, check=False).returncode for command in commands]):
            failed_versions.append(version)
    sys.exit(f"Failed on {', '.join(failed_versions)}" if failed_versions else None)


if __name__ == "__main__":
    main()
