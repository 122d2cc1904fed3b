"""Convenience functions for scripts: from arrays to a program, and from a program to meshes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from progrip_core.errors import ProgripError
from progrip_core.geometry.mesh import Mesh
from progrip_core.pipeline.inference import infer
from progrip_core.program import Program
from progrip_core.result import Source
from progrip_core.settings import Settings


def find_parts(
    vertices: ArrayLike, faces: np.ndarray | Sequence[Sequence[int]], settings: Settings | None = None
) -> Program:
    """Infer the shape program of a mesh.

    Args:
        vertices: Positions, (V, 3).
        faces: Vertex indices as an (F, k) array, or as a list of convex polygons of any sizes.
        settings: Inference settings; the defaults if None.

    Raises:
        ProgripError: If an argument is invalid.
    """
    try:
        if isinstance(faces, np.ndarray):
            corners = faces.ravel()
            face_sizes = np.full(len(faces), faces.shape[1], np.int64)
        else:
            corners = np.concatenate([np.zeros(0, np.int64), *faces])
            face_sizes = np.fromiter(map(len, faces), np.int64)
        mesh = Mesh(np.asarray(vertices, np.float64), corners.astype(np.int64, casting="same_kind"), face_sizes)
    except (IndexError, TypeError, ValueError) as error:
        raise ProgripError(
            f"vertices must be rows of three numbers, and faces rows of whole numbers ({error})"
        ) from error
    return infer(Source(mesh), settings).program


def part_meshes(program: Program, settings: Settings | None = None) -> list[Mesh]:
    """Return one mesh for each part, in the part's frame. `part.matrices` transforms it to each instance."""
    meshes = [part.mesh for part in program.parts if part.mesh]
    if len(meshes) == len(program.parts):
        return meshes
    from progrip_core.implicit.meshing import mesh_parts  # Imports torch, which only latents need.

    return mesh_parts(program, settings)
