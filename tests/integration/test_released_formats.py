"""Files that version 0.1.0 wrote still open, hold the same values, and can be worked on."""

import json
import lzma
import shutil
from pathlib import Path

import bpy
import numpy as np
import pytest
import torch
import trimesh
from safetensors.torch import load_file, save_file

import progrip_core
from progrip_blender import cli
from progrip_blender.bpy_utils import mesh_arrays, view_layer
from progrip_blender.materials import textures
from progrip_core.data import dataset
from progrip_core.models import weights
from progrip_core.models.model import ProgripModel
from progrip_core.training import checkpoints, unsupervised
from progrip_core.training.optimizers import create_optimizers
from progrip_core.training.plad import finetune
from progrip_core.training.plad.checkpoint import PladCheckpoint
from tests.fixtures import scene_models as models
from tests.fixtures.ui_models import get_instance_counts, get_instance_groups

FIXTURES = Path(__file__).parents[1] / "fixtures" / "released"
WEDGE = np.array([[0, 0, 0], [1, 0, 0], [0, 2, 0], [0, 0, 3.5]])


def open_blend(name):
    bpy.ops.wm.open_mainfile(filepath=str(FIXTURES / f"{name}.blend"), load_ui=False)
    view_layer.select_objects(bpy.context, get_instance_groups()[0])


def measure_color_error():
    """The 95th percentile, over all visible triangles, of the texture's deviation from `0.9 * position + 0.5`."""
    errors = []
    for obj in models.get_mesh_objects():
        evaluated = mesh_arrays.read_mesh_arrays(obj.evaluated_get(bpy.context.evaluated_depsgraph_get()).data, [])
        mesh, uv_name, matrix = evaluated.mesh, evaluated.active_layer_names.render_uv, np.array(obj.matrix_world)
        positions = mesh.vertices[mesh.triangles].mean(1) @ matrix[:3, :3].T + matrix[:3, 3]
        uvs = evaluated.layers[uv_name].values[mesh.triangle_corners].mean(1)
        slots = evaluated.face_material_indices[mesh.triangle_faces]
        for slot in np.unique(slots):
            (texture,) = textures.find_bakeable_textures(obj.material_slots[slot].material, uv_name)
            width, height = texture.node.image.size
            pixels = np.array(texture.node.image.pixels[:]).reshape(height, width, 4)
            columns, rows = (uvs[slots == slot] % 1 * (width, height)).astype(int).T
            errors.append(np.abs(pixels[rows, columns, :3] - 0.9 * positions[slots == slot] - 0.5).max(1))
    return np.quantile(np.concatenate(errors), 0.95)


def decompress_fixture(name, path):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(lzma.decompress((FIXTURES / f"{name}.xz").read_bytes()))
    return path


@pytest.fixture
def shape_directory(tmp_path):
    directory = tmp_path / "shapes"
    directory.mkdir()
    for index in range(2):
        trimesh.creation.box((1, 0.4 + 0.1 * index, 0.3)).export(directory / f"table{index}.obj")
    return directory


@pytest.mark.slow
@pytest.mark.usefixtures("addon")
@pytest.mark.parametrize(
    ("name", "instance_counts", "source_count"), [("per_instance_uvs", [4, 1], 1), ("linked_source", [8, 2], 2)]
)
@pytest.mark.parametrize("operator", ["revert", "set_master", "link_near_miss", "join", "restore_source"])
def test_stored_result_under_each_operator_keeps_its_appearance(name, instance_counts, source_count, operator):
    open_blend(name)
    assert get_instance_counts() == instance_counts
    expected = models.read_visible_corners()
    assert len(np.unique(expected["UVMap"], axis=0)) == len(expected["UVMap"]) / source_count
    assert getattr(bpy.ops.progrip, operator)() == {"FINISHED"}
    if operator == "link_near_miss":
        assert get_instance_counts()[0] == 5 * source_count
        models.assert_corners_equal(
            expected, models.read_visible_corners(), attribute_names=["UVMap", "material"], tolerance=0.12
        )
    else:
        models.assert_corners_equal(expected, models.read_visible_corners())
    if operator == "revert":
        assert get_instance_counts().count(1) >= instance_counts[0]
    elif operator in ("join", "restore_source"):
        assert len(models.get_mesh_objects()) == (1 if operator == "join" else source_count)


@pytest.mark.slow
@pytest.mark.usefixtures("addon")
@pytest.mark.parametrize(("operator", "object_count"), [("revert", 5), ("join", 1), ("restore_source", 1)])
def test_stored_fused_result_under_each_operator_keeps_its_baked_colors(operator, object_count):
    open_blend("fused_textured")
    assert get_instance_counts() == [4, 1]
    assert bpy.data.images["Position baked"].packed_file
    assert measure_color_error() < 0.03
    assert getattr(bpy.ops.progrip, operator)() == {"FINISHED"}
    assert len(models.get_mesh_objects()) == object_count
    assert measure_color_error() < 0.03


def test_stored_source_program_once_loaded_has_its_instance_poses():
    program = progrip_core.load(FIXTURES / "source.progrip")
    (part,), (mesh,) = program.parts, progrip_core.part_meshes(program)
    assert program.tolerance == pytest.approx(0.002 * 5.5)
    for index, matrix in enumerate(sorted(part.matrices, key=lambda matrix: matrix[0, 3])):
        actual = mesh.vertices @ matrix[:3, :3].T + matrix[:3, 3]
        np.testing.assert_allclose(actual, WEDGE + np.array([2.25 * index, 0, 0]), atol=1e-5)
    assert len(part.matrices) == 3


@pytest.mark.slow
def test_stored_implicit_program_once_meshed_matches_its_boxes():
    program = progrip_core.load(FIXTURES / "implicit.progrip")
    (part,), (mesh,) = program.parts, progrip_core.part_meshes(program, progrip_core.Settings(part_faces=300))
    assert part.mesh is None
    assert trimesh.Trimesh(mesh.vertices, mesh.triangles).volume == pytest.approx(0.125, rel=0.05)
    for center, matrix in zip((0, 2), sorted(part.matrices, key=lambda matrix: matrix[0, 3]), strict=True):
        actual = mesh.vertices @ matrix[:3, :3].T + matrix[:3, 3] - (center, 0, 0)
        np.testing.assert_allclose([-actual.min(0), actual.max(0)], [[0.5, 0.25, 0.125]] * 2, atol=0.02)


@pytest.mark.slow
def test_stored_checkpoint_once_loaded_restores_weights_and_optimizer_state(tmp_path):
    path, model = decompress_fixture("train_program.safetensors", tmp_path / "program"), ProgripModel((1, 2))
    optimizers = create_optimizers(model, weight_decay=0.03)
    record, stored = checkpoints.load_checkpoint(path, model, optimizers), load_file(path)
    assert (record.step, record.shapes, record.progress) == (1, 1, pytest.approx(1 / 3))
    actual = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    for optimizer_index, optimizer in enumerate(optimizers):
        for index, state in optimizer.state_dict()["state"].items():
            actual |= {f"{optimizer_index}/{index}/{name}": tensor for name, tensor in state.items()}
    expected = {name: tensor for name, tensor in stored.items() if not name.startswith("model/critic.")}
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.slow
def test_training_with_stored_run_resumes(shape_directory, tmp_path):
    for stage in ("stage0", "program"):
        decompress_fixture(f"train_{stage}.safetensors", tmp_path / "weights.run" / f"{stage}.safetensors")
    (tmp_path / "weights.run" / "run.json").write_text(json.dumps([str(shape_directory.resolve()), [1, 2]]))
    options = unsupervised.UnsupervisedConfig(
        step_count=2, slots=(1, 2), batch_size=1, device="cpu", job_count=1, cache_directory=tmp_path / "cache"
    )
    lines = []
    unsupervised.train_unsupervised(shape_directory, tmp_path / "weights", options, log=lines.append)
    assert any(line.endswith("from step 2") for line in lines)
    assert weights.load_model(tmp_path / "weights", "cpu", allow_paper_layout=True).slots == (1, 2)


@pytest.mark.slow
@pytest.mark.parametrize("is_shipped", [False, True])
def test_finetuning_with_stored_checkpoint_resumes(shape_directory, tmp_path, monkeypatch, is_shipped):
    path, model = (
        decompress_fixture("finetune.checkpoint", tmp_path / "tuned.checkpoint"),
        ProgripModel(segmenter_config=None),
    )
    run_id = "bb57dc8b078eea69af6a0a7ca1fa6a6d6ba342e8a9afd928df9135faa3d451bd"
    state = PladCheckpoint(path, run_id).restore(model)
    assert (state.seconds, state.search_seconds) == pytest.approx((54.21, 37.7905))
    assert state.last_search_rounds == {0: 0}
    assert state.history[0][1].fit == pytest.approx(99.8249)
    assert [len(part.matrices) for part in state.best_programs[0][0].parts] == [4, 1]
    torch.testing.assert_close(state.best_state_dict, dict(model.state_dict()), rtol=0, atol=0)

    # The run's id hashes the options, the initial weights and the cache file names. It must not change.
    tensors = {name.removeprefix("network/"): tensor for name, tensor in load_file(path).items() if "network/" in name}
    save_file(tensors, tmp_path / "initial", {"format": "progrip-weights", "version": "2"})
    if is_shipped:  # The fixture's initial weights are a quantized version of those that 0.1.0 shipped.
        monkeypatch.setattr(finetune, "SHIPPED_WEIGHTS_PATHS", (weights.DEFAULT_WEIGHTS_PATH, tmp_path / "initial"))
    prepared = dataset.prepare_dataset(shape_directory, tmp_path / "cache", 1)
    shapes = dataset.ShapeDataset(
        [(entry, file.rename(file.with_stem(entry.files[0].stem))) for entry, file in prepared.cache_entries]
    )

    def interrupt_once_resumed(line):
        if "from minute 0.9" in line:
            raise KeyboardInterrupt

    options = finetune.Tuning(0.1, weights=None if is_shipped else tmp_path / "initial", device="cpu")
    with pytest.raises(KeyboardInterrupt):
        finetune.finetune_model(shapes, tmp_path / "tuned", options, interrupt_once_resumed)


@pytest.mark.slow
def test_convert_with_stored_report_recognizes_its_outputs(tmp_path):
    output_directory = shutil.copytree(FIXTURES / "converted", tmp_path / "out")
    report_path = output_directory / "report.json"
    stored = json.loads(report_path.read_text().replace("INPUT_DIRECTORY", tmp_path.resolve().as_posix()))
    report_path.write_text(json.dumps(stored))

    def convert_tetrahedron(name):
        trimesh.Trimesh(WEDGE, [[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]]).export(tmp_path / name)
        options = ["--out", str(output_directory), "--find", "loose", "--format", "glb", "--jobs", "1"]
        assert not cli.main(["convert", str(tmp_path / name), *options])
        return {record["output"]: record for record in json.loads(report_path.read_text())["files"]}

    (expected,) = stored["files"]
    assert (expected["parts"], expected["copies"]) == (1, 3)
    assert expected.items() <= convert_tetrahedron("other.obj")["wedges.glb"].items()
    assert convert_tetrahedron("wedges.obj")["wedges.glb"]["faces_before"] == 4
    assert not list(output_directory.glob("*.kept*"))
