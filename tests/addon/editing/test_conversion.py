"""Conversions that fail or are canceled midway."""

import bpy
import pytest

from progrip_blender import worker_client
from progrip_blender.editing import conversion
from progrip_blender.ui.properties import get_settings_and_options
from progrip_core.errors import ProgripError
from tests.fixtures import scene_models as models
from tests.fixtures.ui_models import (
    create_box_model,
    get_instance_counts,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("addon", "scene")]


def _delete_source(obj):
    bpy.data.objects.remove(obj)


def _move_source(obj):
    obj.location.x += 1


def _edit_source(obj):
    obj.data.vertices[0].co.x += 1
    obj.data.update()


def _kill_worker(_):
    worker_client.active_worker.process.kill()


@pytest.mark.parametrize(
    ("inject_fault", "message"),
    [(_delete_source, "deleted"), (_move_source, "moved"), (_edit_source, "edited"), (_kill_worker, "worker process")],
)
def test_convert_objects_with_fault_during_inference_raises_and_changes_nothing(inject_fault, message):
    source = create_box_model()
    worker_client.stop()  # A cold worker cannot finish before the fault is injected.
    settings, options = get_settings_and_options(bpy.context)
    steps = conversion.convert_objects(
        bpy.context, [source], conversion.create_inference_function(settings), settings, options
    )
    next(step for step in steps if step.allows_user_edits)
    inject_fault(source)
    before = models.capture_file_state()
    with pytest.raises(ProgripError, match=message):
        list(steps)
    assert models.capture_file_state() == before


def test_convert_objects_closed_at_any_step_changes_nothing():
    source = create_box_model()
    settings, options = get_settings_and_options(bpy.context)
    before = models.capture_file_state()
    for last_step_index in range(100):
        steps = conversion.convert_objects(
            bpy.context, [source], conversion.create_inference_function(settings), settings, options
        )
        non_waiting_steps = (step for step in steps if not (step.is_waiting or step.is_committed))
        if (
            len([step for _, step in zip(range(last_step_index + 1), non_waiting_steps, strict=False)])
            <= last_step_index
        ):
            break
        steps.close()
        assert models.capture_file_state() == before
    assert last_step_index > 10
    assert get_instance_counts() == [5, 1]
