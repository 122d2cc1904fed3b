"""Convert a joined scene of 6,000 instances of 170 prototypes, and one a tenth its size; print CPU time and memory."""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import trimesh
from scipy.spatial.transform import Rotation

from benchmarks.harness import PROGRIP_EXECUTABLE, print_table, read_report_entries
from progrip_core import load

INSTANCE_COUNT = 6000
PROTOTYPE_COUNT = 170
# These ranges give about 670 triangles for each instance, and 4 million in total.
SECTION_COUNT_RANGE = (12, 25)
RING_COUNT_RANGE = (15, 24)
MIRRORED_FRACTION = 0.2
SHUFFLED_FRACTION = 0.2  # instances with permuted vertex and face order


def create_scene_mesh(instance_count: int, prototype_count: int) -> trimesh.Trimesh:
    """Join randomly posed surfaces of revolution. Half of the prototypes are deformed to remove their symmetry."""
    rng = np.random.default_rng(0)
    prototypes = []
    for prototype_index in range(prototype_count):
        ring_count = rng.integers(*RING_COUNT_RANGE)
        profile = np.column_stack([rng.uniform(0.1, 0.3, ring_count), np.linspace(0, 1, ring_count)])
        prototype = trimesh.creation.revolve(
            np.vstack([[0, 0], profile, [0, 1]]), sections=rng.integers(*SECTION_COUNT_RANGE)
        )
        deformation = prototype_index % 2 * 0.3 * prototype.vertices[:, [2, 0, 1]] ** 2
        prototypes.append((prototype.vertices + deformation, np.array(prototype.faces)))
    all_vertices = []
    all_faces = []
    vertex_offset = 0
    for instance_index, rotation in enumerate(Rotation.from_quat(rng.normal(size=(instance_count, 4))).as_matrix()):
        vertices, faces = prototypes[instance_index % prototype_count]
        if rng.random() < MIRRORED_FRACTION:
            vertices = -vertices
            faces = faces[:, ::-1]
        if rng.random() < SHUFFLED_FRACTION:
            order = rng.permutation(len(vertices))
            vertices = vertices[order]
            faces = rng.permutation(np.argsort(order)[faces])
        all_vertices.append(vertices @ rotation.T + rng.uniform(0, 2 * instance_count ** (1 / 3), 3))
        all_faces.append(faces + vertex_offset)
        vertex_offset += len(vertices)
    return trimesh.Trimesh(np.vstack(all_vertices), np.vstack(all_faces), process=False)


def main() -> None:
    """Run the benchmark and print its table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fractions", type=float, nargs="+", default=[0.1, 1], help="fractions of the full scene")
    rows = []
    for fraction in parser.parse_args().fractions:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "scene.ply")
            output_directory = Path(directory, "out")
            mesh = create_scene_mesh(int(INSTANCE_COUNT * fraction), int(PROTOTYPE_COUNT * fraction))
            mesh.export(path)
            process = subprocess.Popen(
                [PROGRIP_EXECUTABLE, "convert", path, "--out", output_directory, "--jobs", "1"],
                stdout=subprocess.DEVNULL,
            )
            usage = os.wait4(process.pid, 0)[2]
            parts = load(output_directory / "scene.progrip").parts
            (entry,) = read_report_entries(output_directory)
        seconds = usage.ru_utime + usage.ru_stime
        triangle_count = len(mesh.faces)
        total_seconds = sum(duration for stage, duration in entry["seconds"].items() if ":" not in stage)
        inference_fraction = entry["seconds"]["infer"] / total_seconds
        instance_count = sum(len(part.translations) for part in parts)
        rows.append(
            (
                triangle_count,
                len(parts),
                instance_count,
                seconds,
                1e6 * seconds / triangle_count,
                inference_fraction,
                usage.ru_maxrss / 2**20,
            )
        )
    print_table(
        [
            "Triangles",
            "Parts",
            "Instances",
            "CPU seconds",
            "µs per triangle",
            "Fraction in inference",
            "Peak GB of one process",
        ],
        rows,
    )


if __name__ == "__main__":
    main()
