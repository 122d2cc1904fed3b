import json

import numpy as np
import pytest
import trimesh

from progrip_core.errors import ProgripError
from progrip_core.evaluation.runner import EvaluationConfig, evaluate_directory, format_report_table
from progrip_core.settings import Settings
from tests.fixtures.datasets import create_desk_mesh


@pytest.mark.slow
@pytest.mark.parametrize("is_open", [False, True])
def test_evaluate_directory_meshes_are_scored_and_invalid_file_logged(tmp_path, is_open):
    (tmp_path / "in").mkdir()
    mesh = create_desk_mesh(0.5)
    if is_open:  # the legs lack their hidden ends
        mesh.update_faces((mesh.face_normals[:, 1] < 0.9) | (np.arange(60) < 12))
    mesh.apply_scale(70).apply_translation((300, 0, 0)).export(tmp_path / "in/desk.obj")
    (tmp_path / "in/broken.obj").write_text("v 1 2\nf 1 2 9\n")
    config = EvaluationConfig(Settings("implicit"), job_count=1, cache_directory=tmp_path / "cache")
    messages = []
    report = evaluate_directory(tmp_path / "in", tmp_path / "out", config, log=messages.append)
    means = report["means"]["all"]
    assert (means["shapes"], means["parts"], means["objects"], means["links"]) == (1, 2, 5, 3)
    assert means["iou"] > 0.9 and means["f_score"] > 95 and 500 < means["bytes"] < 30_000 and "miou" not in means
    assert len(messages) == 1 and "broken.obj" in messages[0]
    assert json.loads((tmp_path / "out/evaluation.json").read_text()) == report
    assert f"{means['iou']:.3f}" in format_report_table(report)
    exported = np.load(tmp_path / "out/desk.segments.npz")
    assert len(set(exported["object"][exported["points"][:, 1] < -10])) == 4
    assert len(set(exported["segment"][exported["points"][:, 1] < -10])) == 1


@pytest.mark.slow
def test_evaluate_directory_listed_split_votes_with_training_labels_only(tmp_path):
    """The scored desk has its labels swapped, so only a leak of test labels predicts them."""
    (tmp_path / "in/train_test_split").mkdir(parents=True)
    (tmp_path / "in/04379243").mkdir()
    for split, height, labels in (("train", 0.45, (47, 48)), ("test", 0.5, (48, 47))):
        points, faces = trimesh.sample.sample_surface(mesh := create_desk_mesh(height), 2500, seed=0)
        rows = np.column_stack([points, mesh.face_normals[faces], np.where(faces < 12, *labels)])
        np.savetxt(tmp_path / f"in/04379243/{split}.txt", rows)
        file_list = json.dumps([f"shape_data/04379243/{split}"])
        (tmp_path / f"in/train_test_split/shuffled_{split}_file_list.json").write_text(file_list)
    config = EvaluationConfig(Settings("implicit"), job_count=1, cache_directory=tmp_path / "cache")
    (name, scores), *others = evaluate_directory(tmp_path / "in", tmp_path / "out", config)["shapes"].items()
    assert (name, others) == ("04379243/test", [])
    assert scores["own_miou"] > 0.85 and scores["miou"] < 0.15 and "f_score" not in scores
    exported = np.load(tmp_path / "out/04379243/test.segments.npz")
    assert (exported["label"] + exported["true_label"] == 47 + 48).mean() > 0.9


@pytest.mark.slow
def test_evaluate_directory_invalid_arguments_raises_before_conversion(tmp_path):
    create_desk_mesh(0.5).export(tmp_path / "desk.obj")
    config = {"settings": Settings("implicit"), "job_count": 1, "cache_directory": tmp_path / ".cache"}
    for output_path, changes, message in [
        ("desk.obj", {}, "Cannot write"),
        ("out", {"segment_count": 0}, "--segments"),
        ("out", {"train_directory": tmp_path}, "--train"),
        ("out", {"settings": Settings("implicit", weights=str(tmp_path / "none"))}, "cannot be read"),
    ]:
        with pytest.raises(ProgripError, match=message):
            evaluate_directory(tmp_path, tmp_path / output_path, EvaluationConfig(**config | changes))
