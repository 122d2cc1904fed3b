import pytest
import trimesh

from train.segmenter_data.library import read_mesh_model


@pytest.fixture(scope="session")
def table_path(tmp_path_factory):
    """A top on four legs, each with a foot."""
    components = [trimesh.creation.box((1, 0.06, 0.6))]
    for x in (-0.4, 0.4):
        for z in (-0.22, 0.22):
            components.append(trimesh.creation.box((0.06, 0.4, 0.06)).apply_translation((x, -0.22, z)))
            components.append(trimesh.creation.icosphere(1, 0.06).apply_translation((x, -0.44, z)))
    path = tmp_path_factory.mktemp("meshes") / "table.stl"
    trimesh.util.concatenate(components).export(path)
    return path


@pytest.fixture(scope="session")
def table(table_path):
    return read_mesh_model(table_path)
