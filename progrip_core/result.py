"""The input and the output of inference. F and C count the faces and the face corners of a mesh."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from progrip_core.geometry.arrays import BoolArray, FloatArray, IntArray
from progrip_core.geometry.mesh import Mesh
from progrip_core.program import Part, Program

# Receives the display name of the current stage and the completed fraction of all work.
ProgressCallback = Callable[[str, float], None]


@dataclass(frozen=True, eq=False)
class Source:
    """All input objects as one mesh in one coordinate system. A mesh without faces is a point cloud.

    Attributes:
        mesh: The geometry.
        face_objects: Object index of each face, (F,). No instance spans two objects.
        corner_appearances: Labels that are equal where UVs, colors and material are, (C,) int64. They only select
            among poses that fit equally well.
        face_materials: Material index of each face, (F,). It selects among poses where no UVs match.
        corner_uvs: Coordinates in the rendered UV map, (C, 2). They locate the seams.
        culls_backfaces: Whether a material hides back faces, so that an inside-out instance must stay inside out.
        face_pixels: Pixels per UV unit in the largest texture of each face, (F,). A face with 0 is never baked.
    """

    mesh: Mesh
    face_objects: IntArray | None = None
    corner_appearances: IntArray | None = None
    face_materials: IntArray | None = None
    corner_uvs: FloatArray | None = None
    culls_backfaces: bool = False
    face_pixels: IntArray | None = None

    @property
    def has_appearance(self) -> bool:
        """Whether appearance can select among poses."""
        return self.corner_appearances is not None or self.face_materials is not None

    def select_faces(self, faces: IntArray, mesh: Mesh) -> "Source":
        """Return the source of `mesh`, which consists of (N,) `faces` of one object, with their UVs and materials."""
        corner_uvs = None if self.corner_uvs is None else self.corner_uvs[self.mesh.get_face_corners(faces)]
        face_materials = None if self.face_materials is None else self.face_materials[faces]
        face_pixels = None if self.face_pixels is None else self.face_pixels[faces]
        return Source(mesh, face_materials=face_materials, corner_uvs=corner_uvs, face_pixels=face_pixels)


@dataclass(frozen=True, eq=False)
class UVLayout:
    """The UV map that all instances of a part share, and the N pixels that it uses in each one's images.

    Attributes:
        size: Width and height in pixels.
        corner_uvs: Coordinates of the corners of the part's mesh, (C, 2) float32.
        pixels: Row-major pixel indices from the lower left, (N,).
        is_exposed: Whether each pixel is on the surface, and not on a cap or in a chart's margin, (N,).
        cap_weights: How far each pixel fades into the instance's median color, (N,) float32. It is 0 on the surface,
            and 1 on a cap away from its rim.
    """

    size: tuple[int, int]
    corner_uvs: FloatArray
    pixels: IntArray
    is_exposed: BoolArray
    cap_weights: FloatArray


@dataclass(frozen=True, eq=False)
class Atlas:
    """Where each pixel of one instance's baked images samples the source's textures.

    Attributes:
        layout: The part's layout, with N used pixels.
        uvs: Coordinates in the source's UV map, (N, 2).
        materials: Indices as in `Source.face_materials`, (N,).
        tangent_rotations: Maps from a normal map's X and Y in the source to those in the atlas, in units of 1/127,
            (N, 2, 2).
    """

    layout: UVLayout
    uvs: FloatArray
    materials: IntArray
    tangent_rotations: IntArray


@dataclass(frozen=True, eq=False)
class SourceCorrespondence:
    """The location of one instance's faces and corners on the source mesh, for transferring attributes.

    Without weights, each corner is exactly one source corner. With weights, it interpolates the three corners of one
    source triangle, and the corners of a face never straddle a UV seam.
    """

    faces: IntArray  # (F,) source face of each face of the part's mesh
    corners: IntArray  # (C,) source corners, or (C, 3) with weights
    weights: FloatArray | None = None  # (C, 3) float32 barycentric coordinates
    baked: Atlas | None = None  # replaces the render UV map and its images, on a textured linked or implicit part

    def map_indices(self, faces: IntArray, corners: IntArray) -> "SourceCorrespondence":
        """Convert indices into a submesh to those of the whole mesh, given the submesh's `faces` and `corners`."""
        return replace(self, faces=faces[self.faces], corners=corners[self.corners])


@dataclass(frozen=True, eq=False)
class MeshedPart:
    """A part with its mesh, which has the geometry of instance 0 without mirroring. All its instances exist."""

    part: Part
    mesh: Mesh  # in the part's frame
    origins: list[SourceCorrespondence]  # one for each instance; empty for a point cloud
    cap_face_count: int = 0  # the last so many faces close the cuts, and are not the source's
    pivot: FloatArray | None = None  # (3,) in the part's frame: its joint, or a point on its axle


@dataclass(frozen=True)
class NearMiss:
    """A candidate instance whose error exceeds the tolerance, and which therefore is not linked."""

    part: int  # index in the program
    matrix: FloatArray  # (4, 4) pose of the part
    error: float  # in model units
    faces: IntArray  # source faces that the instance would replace
    replaced_part: int | None = None  # on a fused mesh: the unlinked part that it would replace as a whole


@dataclass(frozen=True, eq=False)
class Result:
    """A program with its meshes. They cover the whole source: unique geometry is in parts with one instance."""

    program: Program
    built: list[MeshedPart]  # built[i].part is program.parts[i]
    near_misses: list[NearMiss] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # messages for the user
    seconds: dict[str, float] = field(default_factory=dict)  # duration of each stage
