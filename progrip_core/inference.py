"""The documented entry point for finding the instances of selected faces."""

import numpy as np

from progrip_core.pipeline.inference import find_instances_of_faces
from progrip_core.result import Result, Source
from progrip_core.settings import Settings


def copies_of(source: Source, faces: np.ndarray, settings: Settings | None = None) -> Result:
    """Find every exact instance of a set of faces.

    Args:
        source: Mesh to search.
        faces: Indices of the selected faces, (N,).
        settings: Inference settings; the defaults if None.

    Returns:
        A result whose part 0 has the selected faces as its first instance. All other faces are the remainder.
    """
    return find_instances_of_faces(source, faces, settings)
