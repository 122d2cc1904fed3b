"""Drive a real Blender window under Xvfb through install, run, cancel, pick, edit and undo, and take screenshots."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blender", default="blender", help="a Blender program with a window, 4.2 or newer")
    parser.add_argument("--zip", type=Path, help="a full zip for that Blender (default: the small one and this Python)")
    parser.add_argument("--mesh", type=Path, help="an OBJ or GLB file with a row of parts (default: the example chair)")
    parser.add_argument("--out", type=Path, default=ROOT / "out/window", help="the directory for the screenshots")
    parser.add_argument("--only", nargs="+", metavar="CHECK", help="run only these functions of window_session.py")
    arguments = parser.parse_args()
    (output_directory := arguments.out.resolve()).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output_directory) as scratch_directory:
        if not arguments.zip:
            subprocess.run([sys.executable, ROOT / "build_addon.py", "--small", "--out", scratch_directory], check=True)
        if not (mesh := arguments.mesh):
            subprocess.run(
                [sys.executable, ROOT / "examples/fused_chair.py", mesh := Path(scratch_directory, "Chair.obj")],
                check=True,
            )
        config = {
            "zip": arguments.zip or next(Path(scratch_directory).glob("*.zip")),
            "mesh": mesh,
            "output_directory": output_directory,
        }
        config = {name: str(path.resolve()) for name, path in config.items()}
        config |= {"python": "" if arguments.zip else sys.executable, "driver": sys.executable, "only": arguments.only}
        (report_file := output_directory / "report.json").unlink(missing_ok=True)
        xvfb_command = ["xvfb-run", "--auto-servernum", "--server-args=-screen 0 1280x900x24"]
        window_arguments = ["-noaudio", "--enable-event-simulate", "--window-geometry", "0", "0", "1280", "900"]
        script_arguments = ["--python", Path(__file__).with_name("window_session.py"), "--", json.dumps(config)]
        environment = os.environ | {"BLENDER_USER_RESOURCES": scratch_directory}
        subprocess.run(
            [*xvfb_command, arguments.blender, *window_arguments, *script_arguments],
            env=environment,
            check=False,
            timeout=1800,
        )
    report = json.loads(report_file.read_text())
    time.sleep(1)
    if any(Path(f"/proc/{worker_pid}/exe").exists() for worker_pid in report.pop("workers")):
        report["failure"] = "A worker outlived Blender"
    print(json.dumps(report, indent=2))
    sys.exit(report.get("failure"))


if __name__ == "__main__":
    main()
