import hashlib
import shutil

import numpy as np
import pytest

from progrip_blender.cli import read_with_blender
from progrip_core.data import dataset, discovery, readers
from progrip_core.errors import ProgripError
from tests.fixtures.datasets import assert_matches_table, prepare_and_log
from tests.fixtures.training_shapes import create_table_mesh, read_mesh_or_crash


@pytest.mark.slow
def test_prepare_dataset_invalid_files_are_logged_and_valid_ones_cached(directory, monkeypatch):
    invalid_files = {
        "text.obj": "not a mesh",
        "empty.stl": "",
        "truncated.glb": "glTF",
        "line.obj": "v 0 0 0\nv 1 0 0\nv 2 0 0\nf 1 2 3",
    }
    invalid_files |= {"nan.obj": "v 0 0 0\nv 1 0 0\nv 0 nan 0\nf 1 2 3", "pointcloud/pointcloud.npz": "PK"}
    (directory / "pointcloud").mkdir()
    for name, text in (invalid_files | {"._hidden.obj": "", "notes.txt": "1 2 3"}).items():
        (directory / name).write_text(text)
    with pytest.raises(ProgripError, match="holds no shape"):
        prepare_and_log(directory)
    create_table_mesh().export(directory / "table.obj")
    (directory / "loop").symlink_to(directory)
    shapes, messages = prepare_and_log(directory)
    assert shapes.names == ["table"]
    assert sorted(line.split()[1].rstrip(":") for line in messages) == sorted(invalid_files)

    read_names = []
    monkeypatch.setattr(
        dataset, "read_shape", lambda entry, reader: read_names.append(entry.name) or readers.read_shape(entry)
    )
    prepare_and_log(directory)
    assert "table" not in read_names
    create_table_mesh(0.3).export(directory / "table.obj")
    assert np.ptp(prepare_and_log(directory)[0][0].points[:, 1]) == pytest.approx(0.34)


@pytest.mark.slow
def test_prepare_dataset_after_deadline_reads_one_shape(directory):
    for name in "abc":
        create_table_mesh().export(directory / f"{name}.obj")
    shapes, messages = prepare_and_log(directory, deadline=0)
    assert len(shapes) == 1
    assert "2 of 3" in messages[0]


@pytest.mark.slow
def test_prepare_dataset_reader_crash_skips_only_that_file(directory):
    for name in ("crash", "table"):
        create_table_mesh().export(directory / f"{name}.obj")
    shapes, messages = prepare_and_log(directory, reader=read_mesh_or_crash, job_count=2)
    assert shapes.names == ["table"]
    assert messages == ["Skipped crash.obj: reading it crashed. It may be damaged, or too large for the memory"]


@pytest.mark.slow
def test_prepare_dataset_blender_reader_gives_visible_objects(directory, scene):
    import bpy

    bpy.ops.mesh.primitive_cube_add(size=1, location=(0, 0, 0))
    cube = bpy.context.object
    cube.location = (9, 9, 9)
    cube.hide_viewport = True
    positions = [((x, -0.25, z), (np.sign(x) * 0.08, 0.5, 0.08)) for x in (-0.4, 0.4) for z in (-0.2, 0.2)]
    for location, scale in [*positions, ((0, 0, 0), (1, 0.08, 0.6))]:
        instance = bpy.data.objects.new("Instance", cube.data)
        scene.collection.objects.link(instance)
        instance.location = location
        instance.scale = scale
    bpy.ops.wm.save_as_mainfile(filepath=str(directory / "table.blend"), copy=True)
    shutil.copy(__file__, directory / "broken.fbx")
    shapes, messages = prepare_and_log(directory, reader=read_with_blender)
    assert_matches_table(shapes[0])
    assert [line.split()[1] for line in messages] == ["broken.fbx:"]


def test_cache_filename_blender_reader_hashes_string_in_stored_checkpoints(directory):
    path = (directory / "table.obj").resolve()
    path.write_text("12345")
    key = f"('1', [({path!r}, 5, {path.stat().st_mtime_ns}), 'read_with_blender'])"
    expected = hashlib.sha256(key.encode()).hexdigest()[:32] + ".safetensors"
    assert dataset.compute_cache_filename(discovery.DatasetEntry("table", (path,)), read_with_blender) == expected


def test_shape_dataset_damaged_cache_file_raises(tmp_path):
    (tmp_path / "cached").write_text("damaged")
    shapes = dataset.ShapeDataset([(discovery.DatasetEntry("table", (tmp_path / "table.obj",)), tmp_path / "cached")])
    with pytest.raises(ProgripError, match="Remove it"):
        shapes[0]


@pytest.mark.slow
def test_prepare_dataset_cache_file_locked_by_another_process_is_used(directory, monkeypatch):
    write_atomically = dataset.write_atomically

    def write_as_other_process(path, data):
        write_atomically(path, data)
        raise ProgripError(f"Cannot write {path}: Access is denied")

    create_table_mesh().export(directory / "table.obj")
    monkeypatch.setattr(dataset, "write_atomically", write_as_other_process)
    shapes, messages = prepare_and_log(directory)
    assert (len(shapes), messages) == (1, [])
