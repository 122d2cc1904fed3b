from dataclasses import replace

import pytest

from progrip_core.errors import ProgripError
from progrip_core.languages.registry import LANGUAGE_CLASSES, get_language
from progrip_core.languages.weights import LANGUAGE_WEIGHTS_FORMAT, get_shipped_weights_path, load_network, save_network
from progrip_core.models.weights import DEFAULT_WEIGHTS_PATH


@pytest.mark.parametrize("name", LANGUAGE_CLASSES)
def test_shipped_weights_are_small_and_survive_saving(name, tmp_path):
    language = get_language(name)
    assert get_shipped_weights_path(language).stat().st_size <= 3_000_000
    network = load_network(language, device="cpu")
    save_network(network, tmp_path / "copy")
    copy = load_network(language, tmp_path / "copy", "cpu").state_dict()
    assert all(tensor.equal(copy[key]) for key, tensor in network.state_dict().items())


def test_load_network_invalid_files_raise(tmp_path):
    language = get_language("csg2d")
    shipped_path = get_shipped_weights_path(language)
    data = shipped_path.read_bytes()
    (tmp_path / "truncated").write_bytes(data[:-100])
    (tmp_path / "flipped").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    tensors, header = LANGUAGE_WEIGHTS_FORMAT.read(shipped_path)
    replace(LANGUAGE_WEIGHTS_FORMAT, version="2").write(tmp_path / "newer", tensors, **header)
    for path, message in {
        tmp_path / "missing": "cannot be read",
        tmp_path / "truncated": "cannot be read",
        tmp_path / "flipped": "is damaged",
        tmp_path / "newer": "newer ProGRIP",
        DEFAULT_WEIGHTS_PATH: "does not hold the weights of a shape language",
        get_shipped_weights_path(get_language("csg3d")): "for csg3d, not for csg2d",
    }.items():
        with pytest.raises(ProgripError, match=message):
            load_network(language, path, "cpu")
