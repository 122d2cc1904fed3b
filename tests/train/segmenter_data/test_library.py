import shutil
from dataclasses import replace

import numpy as np
import pytest
import trimesh

from progrip_core.errors import ProgripError
from train.segmenter_data.library import TEST_SOURCE, DecimationConfig, load_models, read_mesh_model, write_library


def test_load_models_library_round_trips_without_test_models(table, tmp_path):
    write_library([replace(table, source=TEST_SOURCE), table], tmp_path / "models.lib")
    (loaded,) = load_models([tmp_path])
    assert (loaded.source, loaded.name) == (table.source, "table")
    np.testing.assert_allclose(loaded.vertices[loaded.faces], table.vertices[table.faces], atol=1 / 4000)


def test_load_models_unusable_meshes_are_skipped_with_warning(table_path, tmp_path, caplog):
    shutil.copy(table_path, tmp_path)
    trimesh.creation.box().export(tmp_path / "single.obj")
    (tmp_path / "broken.obj").write_text("not a mesh")
    assert [model.name for model in load_models([tmp_path])] == ["table"]
    assert "single.obj" in caplog.text
    assert "broken.obj" in caplog.text


@pytest.mark.parametrize("name", ["damaged.lib", "missing"])
def test_load_models_invalid_path_raises(tmp_path, name):
    (tmp_path / "damaged.lib").write_bytes(b"not a library")
    with pytest.raises(ProgripError, match=name):
        load_models([tmp_path / name])


def test_read_mesh_model_dense_mesh_keeps_components(tmp_path):
    spheres = [trimesh.creation.icosphere(4).apply_translation((x, 0, 0)) for x in (0, 1.5)]
    trimesh.util.concatenate(spheres).export(tmp_path / "spheres.ply")
    soup = read_mesh_model(tmp_path / "spheres.ply", DecimationConfig(max_triangle_count=1000)).to_soup()
    assert len(soup.triangles) < 4000
    assert soup.labels.max() == 1
