import pytest
import trimesh

from progrip_core.errors import ProgripError
from progrip_core.languages.registry import get_language
from train.furniture_shapes import load_furniture
from train.segmenter_data.library import LibraryModel, write_library


def test_load_furniture_splits_by_source_and_omits_other_models(tmp_path):
    post = trimesh.creation.box((0.1, 1, 0.1))  # Its y is up.
    names = ["kenney/S_BedTwin", "kenney/chair_2", "kenney/vegetable", "basemesh/desk", "ikea/sofa", "validation/chair"]
    models = [LibraryModel(*name.split("/"), post.vertices, post.faces) for name in names]
    write_library(models, tmp_path / "all.lib")
    splits = load_furniture(get_language("csg3d"), [tmp_path])
    assert [len(split) for split in splits] == [2, 1, 1]
    assert splits.test[0, 0, 16, 16].sum() == 30
    write_library(models[:4], tmp_path / "all.lib")
    with pytest.raises(ProgripError, match="got 1, 0 and 2 models"):
        load_furniture(get_language("csg3d"), [tmp_path])
