import numpy as np
import pytest
import trimesh
from PIL import ExifTags, Image

from progrip_core.errors import ProgripError
from progrip_core.geometry.mesh import Mesh
from progrip_core.languages.rasterization import read_silhouette, render_silhouettes, voxelize_mesh
from tests.fixtures.shape_programs import create_table_mesh, fill_regions

MASK = np.zeros((150, 200), bool)  # An L of 112 x 56 pixels.
MASK[20:132, 30:50] = MASK[112:132, 30:86] = True
EXPECTED = np.zeros((64, 64), bool)
EXPECTED[4:60, 18:28] = EXPECTED[50:60, 18:46] = True


def paint_image(foreground, background, dtype=np.uint8, mask=MASK):
    return Image.fromarray(np.array([background, foreground], dtype)[mask.astype(int)])


IMAGES = {
    "dark on light.png": lambda: paint_image(30, 240),
    "light on dark.png": lambda: paint_image(200, 10),
    "low contrast.bmp": lambda: paint_image(120, 128),
    "bilevel.tif": lambda: Image.fromarray(MASK),
    "16 bits.png": lambda: paint_image(20_000, 60_000, np.uint16),
    "float.tif": lambda: paint_image(0.7, 0.1, np.float32),
    "color.jpg": lambda: paint_image((200, 0, 0), (255, 255, 255)),
    "cmyk.jpg": lambda: paint_image((200, 0, 0), (255, 255, 255)).convert("CMYK"),
    "red on green of equal brightness.png": lambda: paint_image((255, 0, 0), (0, 130, 0)),
    "palette.gif": lambda: paint_image((0, 0, 200), (255, 255, 0)).quantize(2),
    "black on transparent.png": lambda: paint_image((0, 0, 0, 255), (0, 0, 0, 0)),
    "translucent on transparent.png": lambda: paint_image((0, 0, 0, 90), (0, 0, 0, 0)),
    "palette with transparency.png": lambda: paint_image((9, 9, 9, 255), (9, 9, 9, 0)).quantize(2),
    "opaque with alpha.png": lambda: paint_image((0, 0, 0, 255), (255, 255, 255, 255)),
}


@pytest.mark.parametrize("name", IMAGES)
def test_read_silhouette_any_encoding_gives_the_same_pixels(name, tmp_path):
    IMAGES[name]().save(tmp_path / name)
    np.testing.assert_array_equal(read_silhouette(tmp_path / name), EXPECTED)


def test_read_silhouette_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    paint_image(0, 255, mask=np.rot90(MASK)).save(tmp_path / "photo.jpg", exif=exif)
    np.testing.assert_array_equal(read_silhouette(tmp_path / "photo.jpg"), EXPECTED)


def test_read_silhouette_image_of_the_grid_size_is_not_moved(tmp_path):
    mask = np.roll(EXPECTED, 9, 1)
    paint_image(0, 255, mask=mask).save(tmp_path / "small.png")
    np.testing.assert_array_equal(read_silhouette(tmp_path / "small.png"), mask)


def test_read_silhouette_invalid_files_raise(tmp_path):
    paint_image(255, 255).save(tmp_path / "blank.png")
    paint_image((255, 0, 0, 0), (0, 0, 0, 0)).save(tmp_path / "transparent.png")
    paint_image(0, 255).save(tmp_path / "whole.png")
    (tmp_path / "truncated.png").write_bytes((tmp_path / "whole.png").read_bytes()[:-60])
    (tmp_path / "empty.png").touch()
    for name in ("blank", "transparent", "truncated", "empty", "missing"):
        with pytest.raises(
            ProgripError, match="shows no shape" if name in ("blank", "transparent") else "cannot be read"
        ):
            read_silhouette(tmp_path / f"{name}.png")


def test_voxelize_mesh_closed_box_is_solid_and_open_box_is_a_shell():
    box = trimesh.creation.box((3, 1.9, 0.9)).apply_translation((500, 0, 7))
    voxels, to_model = voxelize_mesh(Mesh.from_faces(box.vertices, box.faces))
    np.testing.assert_array_equal(voxels, fill_regions(np.s_[1:31, 6:26, 11:21]))
    np.testing.assert_allclose(to_model @ (1, 16, 16, 1), (498.5, 0, 7, 1), atol=1e-4)
    shell, _ = voxelize_mesh(Mesh.from_faces(box.vertices, box.faces[box.face_normals[:, 2] < 0.5]))
    np.testing.assert_array_equal(shell, voxels & ~fill_regions(np.s_[2:30, 7:25, 12:21]))


def test_voxelize_mesh_flat_quad_is_one_layer():
    quad = Mesh.from_faces([(0, 0, 0.3), (1, 0, 0.3), (1, 1, 0.3), (0, 1, 0.3)], [(0, 1, 2, 3)])
    np.testing.assert_array_equal(voxelize_mesh(quad)[0], fill_regions(np.s_[1:31, 1:31, 16]))


@pytest.mark.parametrize(
    ("last_vertex", "message"), [((2, 0, 0), "no face with an area"), ((0, np.nan, 0), "non-finite")]
)
def test_voxelize_mesh_degenerate_mesh_raises(last_vertex, message):
    with pytest.raises(ProgripError, match=message):
        voxelize_mesh(Mesh.from_faces([(0, 0, 0), (1, 0, 0), last_vertex], [(0, 1, 2)]))


def test_render_silhouettes_table_has_its_top_up():
    front, side = render_silhouettes(create_table_mesh())
    assert (front[18].sum(), side[18].sum()) == (56, 38)
    assert not front[25:, 32].any()
