"""Input expansion and output names."""

from pathlib import Path, PurePosixPath

from hypothesis import given
from hypothesis import strategies as st

from progrip_blender.batch import discovery
from progrip_blender.batch.job import ConversionRecord
from tests.fixtures import batch_samples as samples


def test_assign_output_names_keeps_directories_and_renames_only_collisions(tmp_path):
    def get_names(*arguments, previous_records=()):
        paths = [str(tmp_path / argument) for argument in arguments]
        inputs = discovery.find_inputs(paths, tmp_path / "b/out", previous_records)
        return sorted(discovery.assign_output_names(inputs, previous_records).values())

    files = ["a/chair.obj", "a/chair.FBX", "a/v1.2.stl", "a/._chair.obj", "a/x.txt", "b/chair.obj", "b/out/old.glb"]
    samples.write_files(tmp_path, dict.fromkeys(files, ""))
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert get_names(".") == ["a/chair_fbx", "a/chair_obj", "a/v1.2", "b/chair"]
    assert get_names("*/*.obj") == ["a/chair", "b/chair"]
    assert get_names("a/chair.obj", "a/v1.2.stl", "a/chair.obj") == ["chair", "v1.2"]
    assert get_names("a/chair.obj", "b/chair.obj") == ["a/chair", "b/chair"]
    previous_records = [ConversionRecord(str(tmp_path / "a/chair.obj"), "chair.glb")]
    assert get_names("a/chair.FBX", previous_records=previous_records) == ["chair_fbx"]
    assert get_names("caf\udce9.obj", "caf\udce8.obj") == ["caf_", "caf__2"]


def test_assign_output_names_name_of_another_input_is_not_reused(tmp_path):
    samples.write_files(tmp_path, {"old/chair.obj": "1", "new/chair.obj": "22", "moved/chair.obj": "3"})
    old_path = tmp_path / "old/chair.obj"
    records = [ConversionRecord(str(old_path), "Chair.glb", read={str(old_path): [1, 0]})]

    def get_name(directory):
        path = tmp_path / directory / "chair.obj"
        return discovery.assign_output_names({path: PurePosixPath("chair.obj")}, records)[path]

    assert [get_name(directory) for directory in ("old", "new", "moved")] == ["chair", "chair_2", "chair_2"]
    old_path.unlink()
    assert [get_name(directory) for directory in ("new", "moved")] == ["chair_2", "chair"]


@given(st.sets(st.from_regex(r"([ab]/){0,2}(x|X|x_obj|x_obj_2)\.(obj|OBJ|stl)", fullmatch=True), min_size=1))
def test_assign_output_names_any_inputs_are_unique_ignoring_case(paths):
    names = discovery.assign_output_names({Path("/in", path): PurePosixPath(Path(path).name) for path in paths}, [])
    assert len({name.lower() for name in names.values()}) == len(paths)
