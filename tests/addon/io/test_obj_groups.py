"""The names of OBJ groups."""

import bpy
import pytest

from tests.fixtures.batch_samples import FACES, VERTICES, format_rows
from tests.fixtures.model_import import import_content


def format_groups(statements, vertices=VERTICES):
    """Return an OBJ file in which `statements` maps a face index to the text that precedes that face."""
    faces = (f"{statements.get(index, '')}\nf {a} {b} {c}\n" for index, (a, b, c) in enumerate((FACES + 1).tolist()))
    return format_rows("v ", vertices) + "".join(faces)


@pytest.mark.parametrize("parent_name", [None, "Table"])
def test_import_obj_separate_groups_become_objects(tmp_path, parent_name):
    prefix = f"o {parent_name}\n" if parent_name else ""
    import_content(tmp_path, "a.obj", format_groups({0: f"{prefix}g Top", 4: "g Legs"}))
    objects = [obj for obj in bpy.data.objects if obj.data]
    assert {obj.name: len(obj.data.polygons) for obj in objects} == {"Top": 4, "Legs": 8}
    assert {obj.parent and obj.parent.name for obj in objects} == {parent_name}


def test_import_obj_groups_of_one_surface_become_vertex_groups(tmp_path):
    import_content(tmp_path, "a.obj", format_groups({0: "g Front", 6: "g Back"}))
    (obj,) = bpy.data.objects
    assert (len(obj.data.vertices), obj.vertex_groups.keys()) == (12, ["Front", "Back"])
    assert obj["obj_groups"] == "Front, Back"


def test_import_obj_closed_groups_that_share_an_edge_become_objects(tmp_path):
    vertices = VERTICES.copy()
    vertices[4:8] = VERTICES[:4] * (-1, -1, 1)
    import_content(tmp_path, "a.obj", format_groups({0: "g A", 4: "g B"}, vertices))
    assert bpy.data.objects.keys() == ["A", "B"]


def test_import_obj_one_group_per_object_becomes_a_property(tmp_path):
    import_content(tmp_path, "a.obj", format_groups({0: "o A\ng A", 4: "o B\ng Legs"}))
    assert {obj.name: obj.get("obj_groups") for obj in bpy.data.objects} == {"A": None, "B": "Legs"}
    assert not any(obj.vertex_groups for obj in bpy.data.objects)
