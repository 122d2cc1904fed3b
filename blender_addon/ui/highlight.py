"""Translucent triangles drawn over the viewport's surfaces, and the GPU state that all overlays share."""

from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from mathutils import Matrix

from progrip_core.geometry.arrays import FloatArray, IntArray

# Depth offsets that prevent z-fighting with the colored surface.
PERSPECTIVE_DEPTH_BIAS = 1e-3
ORTHOGRAPHIC_DEPTH_BIAS = 4e-6
HIGHLIGHT_BIAS_FACTOR = 4  # A highlight shows the source, from which a linked instance deviates.
VISIBLE_OPACITY = 0.85
OCCLUDED_OPACITY = 0.15
VERTEX_SHADER = """
void main() {
  local_position = pos;
  gl_Position = ModelViewProjectionMatrix * vec4(pos, 1.0);
}
"""
# The normal follows from the derivatives of the position, so that the batches need no normals.
FRAGMENT_SHADER = """
void main() {
  vec3 local_normal = cross(normalize(dFdx(local_position)), normalize(dFdy(local_position)));
  float light = 0.4 + 0.6 * abs(dot(normalize(NormalMatrix * local_normal), vec3(0.3, 0.5, 0.81)));
  fragment_color = vec4(pow(color.rgb * light, vec3(2.2)), color.a);
}
"""


class HighlightSurface:
    """A mesh whose vertices are uploaded once, however many highlights select among its triangles."""

    def __init__(self, vertices: FloatArray, triangles: IntArray) -> None:
        """Store (V, 3) positions and (T, 3) vertex indices in the GPU's types."""
        self.vertices = np.ascontiguousarray(vertices, np.float32)
        self.triangles = np.ascontiguousarray(triangles, np.int32)

    @cached_property
    def vertex_buffer(self) -> Any:
        """The positions on the GPU."""
        import gpu  # Usable only in a Blender with a window.

        types: Any = gpu.types
        vertex_format = types.GPUVertFormat()
        vertex_format.attr_add(id="pos", comp_type="F32", len=3, fetch_mode="FLOAT")
        buffer = types.GPUVertBuf(vertex_format, len(self.vertices))
        buffer.attr_fill("pos", self.vertices)
        return buffer


@dataclass(frozen=True, eq=False)
class Highlight:
    """Some triangles of a surface, in one color."""

    surface: HighlightSurface
    triangles: IntArray  # (T, 3) int32
    world_matrix: FloatArray  # (4, 4)
    color: tuple[float, float, float]

    def draw(self, context: Any) -> None:
        """Draw the triangles strongly where they are visible, and faintly where something hides them."""
        import gpu

        if not len(self.triangles):
            return
        shader = get_color_shader()
        was_writing_depth = gpu.state.depth_mask_get()
        gpu.state.depth_mask_set(False)  # The hidden triangles would otherwise replace the depth of what hides them.
        with draw_over_surfaces(context, HIGHLIGHT_BIAS_FACTOR), apply_model_matrix(Matrix(self.world_matrix.tolist())):
            for depth_test, opacity in (("GREATER", OCCLUDED_OPACITY), ("LESS_EQUAL", VISIBLE_OPACITY)):
                gpu.state.depth_test_set(depth_test)
                shader.uniform_float("color", (*self.color, opacity))
                self._batch.draw(shader)
        gpu.state.depth_mask_set(was_writing_depth)

    @cached_property
    def _batch(self) -> Any:
        import gpu

        types: Any = gpu.types
        indices = types.GPUIndexBuf(type="TRIS", seq=self.triangles)
        return types.GPUBatch(type="TRIS", buf=self.surface.vertex_buffer, elem=indices)


@cache
def get_color_shader() -> Any:
    """Return a shader that draws lit triangles at `pos` in the uniform sRGB `color`."""
    import gpu

    types: Any = gpu.types
    interface = types.GPUStageInterfaceInfo("progrip_color")
    interface.smooth("VEC3", "local_position")
    info = types.GPUShaderCreateInfo()
    info.push_constant("MAT4", "ModelViewProjectionMatrix")  # Blender sets the matrices of these names.
    info.push_constant("MAT3", "NormalMatrix")
    info.push_constant("VEC4", "color")
    info.vertex_in(0, "VEC3", "pos")
    info.vertex_out(interface)
    info.fragment_out(0, "VEC4", "fragment_color")
    info.vertex_source(VERTEX_SHADER)
    info.fragment_source(FRAGMENT_SHADER)
    return gpu.shader.create_from_info(info)


@contextmanager
def apply_model_matrix(matrix: Matrix) -> Generator[None, None, None]:
    """Transform what is drawn meanwhile by `matrix`."""
    import gpu

    matrix_stack: Any = gpu.matrix
    with matrix_stack.push_pop():
        matrix_stack.multiply_matrix(matrix)
        yield


@contextmanager
def draw_over_surfaces(context: Any, bias_factor: float = 1) -> Generator[None, None, None]:
    """Blend what is drawn meanwhile, and let it pass the depth test where it coincides with a visible surface."""
    import gpu

    matrix_stack: Any = gpu.matrix
    projection = matrix_stack.get_projection_matrix()
    if context.region_data.is_perspective:
        projection[2][3] -= bias_factor * PERSPECTIVE_DEPTH_BIAS * abs(projection[2][3])
    else:
        projection[2][3] -= bias_factor * ORTHOGRAPHIC_DEPTH_BIAS
    gpu.state.blend_set("ALPHA")
    gpu.state.depth_test_set("LESS_EQUAL")
    try:
        with matrix_stack.push_pop_projection():
            matrix_stack.load_projection_matrix(projection)
            yield
    finally:
        gpu.state.depth_test_set("NONE")
        gpu.state.blend_set("NONE")
