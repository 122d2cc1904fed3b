"""Meshes and images as the voxels or pixels that the languages describe."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from scipy import ndimage
from skimage.filters import threshold_otsu

from progrip_core.errors import ProgripError
from progrip_core.geometry.arrays import BoolArray, FloatArray
from progrip_core.geometry.mesh import Mesh
from progrip_core.geometry.sampling import sample_surface
from progrip_core.languages.bitmasks import VOXEL_RESOLUTION
from progrip_core.languages.box_search import MAX_PLANE, MIN_PLANE
from progrip_core.languages.csg2d import IMAGE_RESOLUTION

IMAGE_SPAN = 56  # The longest side of a shape, in pixels.
SAMPLES_PER_CELL_FACE = 24  # Enough for the sampled surface to have no leak.
MAX_SAMPLE_COUNT = 1_000_000
SPAN_SHRINKAGE = 1e-4  # Keeps a shape's outermost faces out of the next cell.


def voxelize_mesh(mesh: Mesh) -> tuple[BoolArray, FloatArray]:
    """Center `mesh` on the grid with a longest side of 30 voxels, and mark what its surface touches or encloses.

    An open surface thus becomes a shell that is one voxel thick.

    Returns:
        The voxels (32, 32, 32), and the transform (4, 4) from voxel coordinates to the mesh's.

    Raises:
        ProgripError: If the mesh has no area, or has non-finite vertices.
    """
    voxels, to_model = _rasterize_surface(mesh, VOXEL_RESOLUTION, MAX_PLANE - MIN_PLANE)
    return ndimage.binary_fill_holes(voxels), to_model


def render_silhouettes(mesh: Mesh) -> BoolArray:
    """Return the orthographic front and side views (2, 64, 64) of a mesh whose z axis is up."""
    voxels, _ = _rasterize_surface(mesh, IMAGE_RESOLUTION, IMAGE_SPAN)
    return np.stack([np.rot90(voxels.any(axis)) for axis in (1, 0)])


def read_silhouette(path: Path) -> BoolArray:
    """Read the shape in an image, as (64, 64) pixels. Unless the image has that size, the shape is cropped and scaled.

    The shape is the opaque area if the border is transparent, and else what differs from the border's median color.
    Otsu's method chooses the threshold.

    Raises:
        ProgripError: If the file is not a readable image, or shows no shape.
    """
    try:
        with Image.open(path) as file:
            contrast = _compute_contrast(ImageOps.exif_transpose(file))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ProgripError(f"{path.name} cannot be read as an image: {error}") from error
    if not np.isfinite(contrast).all() or contrast.min() == contrast.max():
        raise ProgripError(f"{path.name} shows no shape: it is blank, or has non-finite pixels")
    is_high = contrast > threshold_otsu(contrast)
    # Otsu's threshold can lie anywhere in the gap between the two classes, also next to a JPEG's ringing.
    mask = contrast > (contrast[is_high].mean() + contrast[~is_high].mean()) / 2
    return mask if mask.shape == (IMAGE_RESOLUTION, IMAGE_RESOLUTION) else _normalize_silhouette(mask)


def _compute_contrast(image: Image.Image) -> FloatArray:
    """Return how much each pixel (H, W) differs from the background."""
    if image.mode[0] in "IF":  # 16 or 32 bits of gray, which a conversion to RGBA would clip.
        colors = np.asarray(image, np.float32)[..., None]
    else:
        colors = np.asarray(image.convert("RGBA"), np.float32)
        alpha = colors[..., 3]
        if _compute_border_median(alpha) == 0:
            return alpha
        colors[..., :3] *= colors[..., 3:] / 255  # The color of a transparent pixel is arbitrary.
    return np.linalg.norm(colors - _compute_border_median(colors), axis=2)


def _compute_border_median(values: FloatArray) -> FloatArray:
    border = np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])
    return np.quantile(border, 0.5, axis=0, method="lower")


def _normalize_silhouette(mask: BoolArray) -> BoolArray:
    """Center the shape with a longest side of IMAGE_SPAN. A pixel is set if a quarter as covered as the fullest."""
    cropped = mask[ndimage.find_objects(mask.view(np.uint8))[0]]
    width, height = (max(1, round(side * IMAGE_SPAN / max(cropped.shape))) for side in cropped.shape[::-1])
    coverage = np.asarray(Image.fromarray(cropped.astype(np.float32)).resize((width, height), Image.Resampling.BOX))
    pixels = np.zeros((IMAGE_RESOLUTION, IMAGE_RESOLUTION), bool)
    top, left = (IMAGE_RESOLUTION - height) // 2, (IMAGE_RESOLUTION - width) // 2
    pixels[top : top + height, left : left + width] = coverage >= coverage.max() / 4
    return pixels


def _rasterize_surface(mesh: Mesh, resolution: int, span: int) -> tuple[BoolArray, FloatArray]:
    """Mark the cells of a cubic grid that hold a vertex or a surface sample, and return the grid's transform."""
    corners = mesh.vertices[mesh.corners]
    if not np.isfinite(corners).all():
        raise ProgripError("The mesh has non-finite vertices")
    if not len(corners) or not mesh.triangle_areas.sum() > 0:
        raise ProgripError("The mesh has no face with an area")
    lower, upper = corners.min(0), corners.max(0)
    cell_size = (upper - lower).max() / (span - SPAN_SHRINKAGE)
    to_model = np.diag([cell_size, cell_size, cell_size, 1])
    to_model[:3, 3] = (lower + upper - resolution * cell_size) / 2
    sample_count = min(int(SAMPLES_PER_CELL_FACE * mesh.triangle_areas.sum() / cell_size**2), MAX_SAMPLE_COUNT)
    points = np.vstack([corners, sample_surface(mesh, max(sample_count, resolution**2))[0]])
    cells = np.zeros((resolution,) * 3, bool)
    # The offset keeps rounding errors from scattering a flat mesh over the two layers at the grid's middle.
    cells[tuple(((points - to_model[:3, 3]) / cell_size + SPAN_SHRINKAGE / 4).astype(np.int64).T)] = True
    return cells, to_model
