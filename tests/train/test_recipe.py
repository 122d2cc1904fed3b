import shutil
from dataclasses import replace

import pytest
import torch
import trimesh
from safetensors.torch import load_file, save_file

from progrip_core.errors import ProgripError
from progrip_core.models import legacy, weights
from progrip_core.models.segmenter.config import SEGMENTER_PRESETS
from progrip_core.models.segmenter.network import Segmenter
from tests.fixtures.training_shapes import create_table_mesh
from train import recipe, train_generator, train_segmenter
from train.assemble_weights import assemble_weights
from train.pack_library import pack_library
from train.segmenter_data.fusion import FusionConfig
from train.segmenter_data.pool import PoolConfig, ScenePool
from train.segmenter_data.samples import SampleConfig

pytestmark = pytest.mark.slow
SAMPLE_CONFIG = SampleConfig(point_count=400, surface_point_count=1500)
RESOLUTIONS = {f"{style}_resolution_range": (30, 40) for style in ("typical", "wide", "coarse", "smooth")}
POOL_CONFIG = PoolConfig(examples_per_scene=2, window_size=1, fusion=FusionConfig(**RESOLUTIONS))


@pytest.fixture(autouse=True)
def small_recipes(monkeypatch):
    changes = {"sample": SAMPLE_CONFIG, "pool": POOL_CONFIG}
    recipes = train_segmenter.SEGMENTER_RECIPES
    monkeypatch.setitem(recipes, "small", replace(recipes["small"], **changes))
    monkeypatch.setattr(train_generator, "DEFAULT_GENERATOR_RECIPE", train_generator.GeneratorRecipe(**changes))
    monkeypatch.setattr(recipe, "plot_loss_curves", lambda states, path: path.touch())
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # On several threads, two runs can differ in the last bit.
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture
def mesh_directory(tmp_path):
    (directory := tmp_path / "tables").mkdir()
    create_table_mesh().export(directory / "table.obj")
    (directory / "broken.obj").write_text("not a mesh")
    return directory


def add_validation_model(directory):
    bars = [trimesh.creation.box((1, 0.05, 0.05)).apply_translation((0, offset, 0)) for offset in (0, 0.1)]
    name = recipe.VALIDATION_LIST_PATH.read_text().split()[0]
    trimesh.util.concatenate(bars).export(directory / f"{name}.obj")
    return name


def find_changed_modules(path):
    before, after = load_file(weights.DEFAULT_WEIGHTS_PATH), load_file(path)
    return {name.partition(".")[0] for name in after if name not in before or not before[name].equal(after[name])}


@pytest.mark.parametrize(
    ("train", "filename"),
    [
        (train_segmenter.train_segmenter, "segmenter.safetensors"),
        (train_generator.train_generator, "progrip.safetensors"),
    ],
)
def test_recipe_paused_run_resumes_to_equal_weights(mesh_directory, tmp_path, train, filename):
    options = {"step_count": 3, "batch_size": 1, "device": "cpu"}
    train([mesh_directory], tmp_path / "whole", **options)
    train([mesh_directory], tmp_path / "paused", minutes=1e-9, **options)
    assert not (tmp_path / "paused" / filename).exists()
    shutil.rmtree(tmp_path / "paused" / "pool")
    train([mesh_directory], tmp_path / "paused", **options)
    actual, expected = (load_file(tmp_path / name / filename) for name in ("paused", "whole"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert (tmp_path / "paused" / "curves.png").exists()


def test_recipe_from_shipped_weights_each_command_changes_one_module(mesh_directory, tmp_path, capsys):
    add_validation_model(mesh_directory)
    options = {"step_count": 1, "batch_size": 1, "device": "cpu"}
    train_segmenter.train_segmenter([mesh_directory], tmp_path / "first", start=weights.DEFAULT_WEIGHTS_PATH, **options)
    assert "Validation partitions: recall" in capsys.readouterr().out
    assemble_weights(tmp_path / "first" / "segmenter.safetensors", tmp_path / "assembled")
    assert find_changed_modules(tmp_path / "assembled") == {"encoder"}
    train_generator.train_generator([mesh_directory], tmp_path / "second", **options)
    assert "held-out occupancy" in capsys.readouterr().out
    assert find_changed_modules(tmp_path / "second" / "progrip.safetensors") == {"generator"}


def test_assemble_weights_base_preset_loads_and_stays_small(tmp_path):
    save_file(Segmenter(SEGMENTER_PRESETS["base"]).state_dict(), tmp_path / "base")
    assemble_weights(tmp_path / "base", tmp_path / "assembled")
    assert weights.load_model(tmp_path / "assembled", "cpu").encoder.config == SEGMENTER_PRESETS["base"]
    assert (tmp_path / "assembled").stat().st_size < 25e6


def test_assemble_weights_file_without_segmenter_raises(tmp_path):
    with pytest.raises(ProgripError, match="preset"):
        assemble_weights(legacy.VERSION_2_WEIGHTS_PATH, tmp_path / "assembled")
    with pytest.raises(ProgripError, match="--weights"):
        assemble_weights(weights.DEFAULT_WEIGHTS_PATH, tmp_path / "assembled", legacy.VERSION_2_WEIGHTS_PATH)
    assert not list(tmp_path.iterdir())


def test_load_split_models_packed_library_holds_out_listed_names(mesh_directory, tmp_path):
    name = add_validation_model(mesh_directory)
    pack_library([mesh_directory], tmp_path / "models.lib")
    splits = recipe.load_split_models([tmp_path / "models.lib"])
    assert [[model.name for model in models] for models in splits] == [["table"], [name]]
    with pytest.raises(ProgripError, match="--out"):
        pack_library([mesh_directory], tmp_path / "models.lib")


def test_scene_pool_advancing_window_evicts_old_scenes(tmp_path):
    pool = ScenePool([], SAMPLE_CONFIG, tmp_path, POOL_CONFIG)
    for scene_index in range(3):
        assert pool.load_samples(scene_index)[0].points.shape == (400, 3)
    assert sorted(path.stem for path in pool.directory.iterdir()) == ["1", "2"]
