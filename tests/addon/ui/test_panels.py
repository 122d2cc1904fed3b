"""The panels, drawn into a mock layout because the bpy wheel has no window."""

from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import bpy
import pytest

from progrip_blender.ui import panels, part_list
from tests.fixtures.ui_models import create_and_convert_box_model, get_instance_groups, ops

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("addon", "scene")]


def get_first_arguments(layout, method_name):
    return [arguments[0] for name, arguments, _ in layout.mock_calls if name.rpartition(".")[2] == method_name]


def test_panels_with_a_result_draw_only_registered_operators_and_properties():
    create_and_convert_box_model(dent_depth=0.1)
    context = SimpleNamespace(**bpy.context.copy() | {"region": SimpleNamespace(width=300)})
    layout = MagicMock()
    for name, panel in vars(panels).items():
        if name.startswith("PROGRIP_PT_"):
            methods = {key: value for key, value in vars(panel).items() if "draw" in key}
            type(name, (), methods | {"layout": layout})().draw(context)
    operator_names = {name.removeprefix("progrip.") for name in get_first_arguments(layout, "operator")}
    assert {"run_again", "link_near_miss", "reject_near_miss", "join", "export"} <= operator_names <= set(dir(ops))
    property_arguments = [arguments for name, arguments, _ in layout.mock_calls if name.endswith(".prop")]
    assert {hasattr(owner, name) for owner, name in property_arguments} == {True}


def test_part_list_with_a_result_shows_its_meshes_by_descending_instance_count():
    create_and_convert_box_model()
    ui_list = Mock(filter_name="", bitflag_filter_item=1, use_filter_sort_alpha=False)
    flags, positions = part_list.PROGRIP_UL_parts.filter_items(ui_list, bpy.context, bpy.data, "meshes")
    rows = sorted(zip(positions, flags, bpy.data.meshes, strict=True))
    visible_meshes = [mesh_data for _, flag, mesh_data in rows if flag]
    assert visible_meshes == [instances[0].data for instances in get_instance_groups()]

    layout = MagicMock()
    part_list.PROGRIP_UL_parts.draw_item(ui_list, bpy.context, layout, bpy.data, visible_meshes[0], 0, None, "part")
    assert [keywords["text"] for name, _, keywords in layout.mock_calls if name.endswith(".label")] == [
        "5",
        "7",
        "0 mm",
    ]
