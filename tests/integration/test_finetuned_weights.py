"""The command and the add-on load the weights that `finetune` writes."""

from copy import deepcopy

import bpy
import pytest
import trimesh

from progrip_blender.cli import main
from progrip_core import program_file
from progrip_core.data.dataset import prepare_dataset
from progrip_core.training.plad import finetune
from progrip_core.training.plad.loop import PladState, PladTrainer, ProgramScore
from tests.fixtures.ui_models import get_instance_counts, ops, select_objects

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("addon", "scene")]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """A directory with weights biased to link everything, and meshes of a sphere and a bar, which only they link."""
    (mesh_directory := tmp_path_factory.mktemp("tuned") / "meshes").mkdir()
    for length in (3, 4):
        bar = trimesh.creation.box((0.2, 0.3, length)).apply_translation((2, 0, 0))
        (trimesh.creation.icosphere(2) + bar).export(mesh_directory / f"{length}.obj")

    def run_stub_rounds(trainer):
        trainer.network.generator.likeness[-1].bias.data += 1000
        trainer.state = PladState(
            history=[(0, ProgramScore(90, 5)), (1, ProgramScore(95, 1))],
            best_state_dict=deepcopy(trainer.network.state_dict()),
        )
        yield trainer.state

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PladTrainer, "run_rounds", run_stub_rounds)
        patch.setattr(finetune, "compute_mean_score", lambda *_: ProgramScore(95, 1))
        patch.setattr(finetune, "label_verified_instances", lambda shape, model: shape)
        shapes = prepare_dataset(mesh_directory, mesh_directory.parent / "cache", job_count=1)
        finetune.finetune_model(
            shapes, mesh_directory.parent / "tuned.safetensors", finetune.Tuning(device="cpu"), lambda line: None
        )
    return mesh_directory.parent


def test_convert_command_with_finetuned_weights_uses_them(data_directory):
    options = ["--out", data_directory / "out", "--weights", data_directory / "tuned.safetensors", "--no-refine"]
    assert main(["convert", *map(str, [data_directory / "meshes/3.obj", *options])]) == 0
    (part,) = program_file.loads((data_directory / "out/3.progrip").read_bytes()).parts
    assert len(part.translations) > 1


def test_infer_operator_with_finetuned_weights_in_preferences_uses_them(data_directory):
    preferences = bpy.context.preferences.addons["progrip_blender"].preferences
    bpy.ops.wm.obj_import(filepath=str(data_directory / "meshes/3.obj"))
    select_objects(*bpy.context.scene.objects)
    preferences.weights = str(data_directory / "tuned.safetensors")
    try:
        ops.infer(refine=False)
    finally:
        preferences.weights = ""
    (instance_count,) = get_instance_counts()
    assert instance_count > 1
