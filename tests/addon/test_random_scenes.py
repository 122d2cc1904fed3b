"""A random scene evaluates the same after conversion, in the viewport and at render settings, at several frames."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import bpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from progrip_blender.editing import conversion
from progrip_blender.extraction import reader
from progrip_blender.options import BuildOptions
from progrip_blender.progress import run_to_completion
from progrip_blender.storage import source_objects
from progrip_core.pipeline.inference import infer
from progrip_core.settings import Settings
from tests.fixtures import scene_evaluation
from tests.fixtures.scene_evaluation import add_driver, add_offset_modifier, animate_location
from tests.fixtures.scene_models import add_scene_object, capture_file_state, create_joined_boxes, create_random_pose

SETTINGS = Settings(find="loose", tolerance=1e-5)


def set_modifier(obj, modifier_type, **settings):
    modifier = obj.modifiers.new(modifier_type, modifier_type)
    for name, value in settings.items():
        setattr(modifier, name, value)
    return modifier


def set_parent(obj, parent, parent_type):
    obj.parent = parent
    obj.parent_type = parent_type if parent.type == "MESH" else "OBJECT"


def add_constraint(obj, constraint_type, target):
    constraint = obj.constraints.new(constraint_type)
    constraint.target = target
    constraint.influence = 0.4


def add_instancer(obj, _):
    collection = bpy.data.collections.new("Instanced")
    collection.objects.link(obj)
    scene_evaluation.instance_collection(collection, (0, -20, 0))


# Each feature takes an object and an earlier one, so the dependencies have no cycle.
OBJECT_FEATURES = {
    "parent": lambda obj, other: set_parent(obj, other, "OBJECT"),
    "vertex parent": lambda obj, other: obj.type == "EMPTY" and set_parent(obj, other, "VERTEX"),
    "animation": lambda obj, _: animate_location(obj),
    "track": lambda obj, other: add_constraint(obj, "DAMPED_TRACK", other),
    "copy location": lambda obj, other: add_constraint(obj, "COPY_LOCATION", other),
    "property driver": lambda obj, other: (
        obj.animation_data or add_driver(obj, "rotation_euler", other, '["angle"]', 0)
    ),
    "size driver": lambda obj, other: obj.animation_data or add_driver(obj, "delta_location", other, "dimensions.z", 1),
    "animated property": lambda obj, _: obj.driver_add('["angle"]').driver.__setattr__("expression", "frame / 9"),
    "non-uniform scale": lambda obj, _: setattr(obj, "scale", (1, -1.5, 2)),
    "collection instance": add_instancer,
}
MESH_FEATURES = {
    "subdivision": lambda obj, _: set_modifier(obj, "SUBSURF", levels=0, render_levels=1),
    "solidify": lambda obj, _: set_modifier(obj, "SOLIDIFY", thickness=0.05),
    "array": lambda obj, _: set_modifier(obj, "ARRAY", relative_offset_displace=(1.2, 0, 0)),
    "render array": lambda obj, _: set_modifier(obj, "ARRAY", show_viewport=False),
    "mirror": lambda obj, other: set_modifier(obj, "MIRROR", mirror_object=other, use_mirror_merge=False),
    "hook": lambda obj, other: set_modifier(obj, "HOOK", object=other).vertex_indices_set([0, 1]),
    "cap": lambda obj, other: other.type == "MESH" and set_modifier(obj, "ARRAY", count=1, end_cap=other),
    "scene time": lambda obj, _: add_offset_modifier(obj, "GeometryNodeInputSceneTime", "Seconds"),
    "object info": lambda obj, other: add_offset_modifier(obj, "GeometryNodeObjectInfo", "Location", {"Object": other}),
}


@dataclass(frozen=True)
class ObjectRecipe:
    is_mesh: bool
    is_selected: bool
    features: list[tuple[str, int]]  # A feature's name, and a number that selects the earlier object.


FEATURES = st.tuples(st.sampled_from([*OBJECT_FEATURES, *MESH_FEATURES]), st.integers(0, 5))
MOSTLY_TRUE = st.sampled_from([True, True, False])
RECIPES = st.builds(
    ObjectRecipe, MOSTLY_TRUE, MOSTLY_TRUE, st.lists(FEATURES, max_size=3, unique_by=lambda pair: pair[0])
)


def build_scene(recipes):
    """Create an object for each recipe after a plain mesh, and return the selection and the names of the empties."""
    bpy.ops.wm.read_homefile(use_empty=True, use_factory_startup=True)
    objects = []
    selection = []
    for index, recipe in enumerate([ObjectRecipe(True, True, []), *recipes]):
        poses = [create_random_pose(index), create_random_pose(index + 1, mirror=index % 2)]
        obj = create_joined_boxes(poses, f"Mesh {index}") if recipe.is_mesh else add_scene_object(f"Empty {index}")
        obj.location = 1 + index, 2 * index, 7 * index
        obj.rotation_euler.z = 0.3 * index
        obj["angle"] = 0.2 + index
        features = OBJECT_FEATURES | MESH_FEATURES if recipe.is_mesh else OBJECT_FEATURES
        for name, other_index in recipe.features:
            if name in features:
                features[name](obj, objects[other_index % index])
        objects.append(obj)
        if recipe.is_selected:
            selection.append(obj)
    return selection, [obj.name for obj in objects if obj.type == "EMPTY"]


def convert_selection(selection):
    def infer_in_process(snapshot):
        yield from ()
        return infer(snapshot.source, SETTINGS)

    sources = reader.collect_mesh_objects(bpy.context, selection)
    return run_to_completion(
        conversion.convert_objects(bpy.context, sources, infer_in_process, SETTINGS, BuildOptions())
    )


@pytest.mark.slow
@given(st.lists(RECIPES, min_size=2, max_size=5))
def test_convert_objects_random_scene_evaluates_equally(recipes):
    selection, empty_names = build_scene(recipes)
    expected = scene_evaluation.evaluate_scene(empty_names)
    expected_state = capture_file_state()

    result = convert_selection(selection)
    scene_evaluation.assert_evaluations_equal(expected, scene_evaluation.evaluate_scene(empty_names))
    source_objects.restore_sources(bpy.context, result)
    scene_evaluation.assert_evaluations_equal(expected, scene_evaluation.evaluate_scene(empty_names))
    assert capture_file_state() == expected_state

    with tempfile.TemporaryDirectory() as directory:
        scene_evaluation.finalize_and_reload(convert_selection(selection), Path(directory))
    scene_evaluation.assert_evaluations_equal(expected, scene_evaluation.evaluate_scene(empty_names))
    assert bpy.data.objects["Mesh 0"]["angle"] == 0.2
    assert not any(obj.name.endswith(" source") for obj in bpy.data.objects)
