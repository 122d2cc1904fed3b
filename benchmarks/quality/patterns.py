"""Precision and recall of pattern detection on procedural shapes, from the mesh to the program.

The unit is one pattern of one part. It is correct if it has the true kind and joins exactly the true instances, in all
of their sequences. Two instances that are both a translation and a reflection of each other count as either kind.
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from benchmarks.datasets.pattern_shapes import SHAPE_FACTORIES, PatternSolid
from benchmarks.harness import print_table
from progrip_core.api import find_parts
from progrip_core.geometry.arrays import FloatArray, IntArray
from progrip_core.geometry.transforms import make_affine, transform_points
from progrip_core.program import Pattern, Program
from train.mesh_queries import concatenate_meshes
from train.remeshing import remesh_outer_surface

MAX_CENTER_DISTANCE = 0.05  # Of the model size, between an instance and the true one that it stands for.

PatternKey = tuple[str, frozenset[frozenset[int]]]  # The kind, and the sequences as sets of true instance indices.


def infer_shape(solids: list[PatternSolid], is_fused: bool, rng: np.random.Generator) -> tuple[Program, FloatArray]:
    """Convert the shape at a random heading. Return the program, and the centers (N, 3) of the true instances."""
    heading = make_affine(Rotation.from_euler("z", rng.uniform(0, 2 * np.pi)).as_matrix(), rng.normal(size=3))
    instances = [solid.mesh.copy().apply_transform(heading @ pose) for solid in solids for pose in solid.matrices]
    mesh = concatenate_meshes([instances[index] for index in rng.permutation(len(instances))])
    if is_fused:
        mesh = remesh_outer_surface(mesh, Rotation.random(random_state=rng).as_matrix())
    return find_parts(mesh.vertices, mesh.faces), np.array([instance.centroid for instance in instances])


def get_true_keys(solids: list[PatternSolid]) -> set[PatternKey]:
    """Return the patterns that the shape was built with."""
    keys = set()
    first_index = 0
    for solid in solids:
        indices = first_index + np.arange(len(solid.matrices))
        first_index += len(indices)
        if solid.patterns:
            nested_indices = indices.reshape([pattern.count for pattern in solid.patterns])
            keys |= _collect_keys(solid.patterns, [(range(len(solid.patterns)), nested_indices)])
    return keys


def get_detected_keys(program: Program, true_centers: FloatArray) -> set[PatternKey]:
    """Return the program's patterns. An instance that is near no true one gets an index that matches none."""
    tree = KDTree(true_centers)
    max_distance = MAX_CENTER_DISTANCE * np.ptp(true_centers, axis=0).max()
    keys = set()
    for part_index, part in enumerate(program.parts):
        centers = transform_points(part.matrices, np.zeros((1, 3)))[:, 0]
        true_indices = tree.query(centers, distance_upper_bound=max(max_distance, part.scale.max() / 2))[1]
        groups = [group for group in program.pattern_groups if group.part == part_index]
        keys |= _collect_keys(program.patterns, [(group.patterns, true_indices[group.copies]) for group in groups])
    return keys


def _collect_keys(patterns: Sequence[Pattern], groups: Iterable[tuple[Iterable[int], IntArray]]) -> set[PatternKey]:
    sequences: dict[int, set[frozenset[int]]] = defaultdict(set)
    for pattern_indices, instances in groups:
        for axis, index in enumerate(pattern_indices):
            rows = np.moveaxis(instances, axis, -1).reshape(-1, patterns[index].count)
            sequences[index] |= set(map(frozenset, rows.tolist()))
    return {
        ("pair" if patterns[index].count == 2 else patterns[index].kind, frozenset(rows))
        for index, rows in sequences.items()
    }


def main() -> None:
    """Run the benchmark and print its table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tracks", nargs="+", choices=["modeled", "fused"])
    parser.add_argument("--count", type=int, default=3, help="shapes of each family (default: 3)")
    parser.add_argument("--seed", type=int, default=100, help="of the first shape (default: 100)")
    arguments = parser.parse_args()

    table = []
    for track in arguments.tracks:
        counts: dict[str, Counter[str]] = {name: Counter() for name in SHAPE_FACTORIES}
        for name, create_shape in SHAPE_FACTORIES.items():
            for seed in range(arguments.seed, arguments.seed + arguments.count):
                rng = np.random.default_rng(seed)
                solids = create_shape(rng)
                detected = get_detected_keys(*infer_shape(solids, track == "fused", rng))
                expected = get_true_keys(solids)
                counts[name].update(true=len(expected), detected=len(detected), correct=len(expected & detected))
        counts["all"] = sum(counts.values(), Counter())
        for name, row in counts.items():
            ratios = [row["correct"] / row[total] if row[total] else "" for total in ("detected", "true")]
            table.append([track, name, row["true"], row["detected"], row["correct"], *ratios])
    print_table(["Track", "Shapes", "True", "Detected", "Correct", "Precision", "Recall"], table)


if __name__ == "__main__":
    main()
