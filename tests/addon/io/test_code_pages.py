"""Names in OBJ and MTL files that are not Unicode."""

import bpy
import pytest

from tests.fixtures import batch_samples as samples
from tests.fixtures.gltf_samples import encode_image
from tests.fixtures.model_import import import_content

# In cp932, the last byte of the Japanese name is a backslash.
NAMES = {
    "cp1252": "Stühle",
    "cp1250": "dřevo",
    "cp1251": "дерево",
    "cp932": "木目表",
    "gbk": "木纹贴图",
    "cp949": "나무",
}


@pytest.mark.parametrize(("code_page", "name"), NAMES.items())
@pytest.mark.parametrize("has_ascii_library_name", [False, True])
def test_import_obj_code_page_follows_from_existing_files(tmp_path, code_page, name, has_ascii_library_name):
    library_name = "a.mtl" if has_ascii_library_name else f"{name}.mtl"
    library = f"newmtl {name}\r\nmap_Kd maps\\{name}.png\r\n".encode(code_page)
    samples.write_files(tmp_path, {library_name: library, f"maps/{name}.png": encode_image("red")})
    text = f"mtllib {library_name}\no {name}\nusemtl {name}\n{samples.format_obj()}"
    assert import_content(tmp_path, "model.obj", text.encode(code_page)) == []
    assert bpy.data.objects[name].material_slots[0].name == name
    assert bpy.data.images[f"{name}.png"].pixels[:4] == (1, 0, 0, 1)


@pytest.mark.parametrize(("code_page", "name"), [("cp1252", "Stühle"), ("cp1251", "деревянный стул для кухни")])
def test_import_obj_guessed_code_page_is_noted(tmp_path, code_page, name):
    notes = import_content(tmp_path, "model.obj", f"o {name}\n{samples.format_obj()}".encode(code_page))
    assert notes == [f"The names are not UTF-8, and were read as {code_page}."]
    assert bpy.data.objects.keys() == [name]


def test_import_obj_legacy_comment_is_not_noted(tmp_path):
    assert import_content(tmp_path, "model.obj", f"# © 2001\n{samples.format_obj()}".encode("cp1252")) == []
