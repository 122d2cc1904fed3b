import pytest


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "shapes").mkdir()
    return tmp_path / "shapes"
