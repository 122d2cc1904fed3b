from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from progrip_core.errors import ProgripError
from progrip_core.models import legacy, weights
from progrip_core.models.encoder import PointEncoder
from progrip_core.models.model import ProgripModel
from progrip_core.models.segmenter.config import DEFAULT_SEGMENTER_CONFIG, SegmenterConfig

HEADER = {"format": "progrip-weights", "version": "3", "segmenter": DEFAULT_SEGMENTER_CONFIG.to_json()}


def test_save_model_shipped_weights_round_trip(model, tmp_path):
    assert weights.DEFAULT_WEIGHTS_PATH.stat().st_size < 25e6
    weights.save_model(model, tmp_path / "saved.safetensors")
    loaded = weights.load_model(tmp_path / "saved.safetensors", "cpu")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def test_load_model_invalid_file_raises_with_cause(tmp_path):
    tensors, header = weights.WEIGHTS_FORMAT.read(weights.DEFAULT_WEIGHTS_PATH)
    (tmp_path / "cannot be read").write_bytes(weights.DEFAULT_WEIGHTS_PATH.read_bytes()[:5000])
    save_file(tensors, tmp_path / "does not hold")
    save_file(tensors, tmp_path / "for a newer", header | {"version": "99"})
    save_file(tensors | {"decoder.layers.4.bias": torch.tensor([torch.nan])}, tmp_path / "are damaged", header)
    for index, path in enumerate(list(tmp_path.iterdir())):
        with pytest.raises(ProgripError, match=path.name):
            weights.load_model(path.rename(tmp_path / f"{index}.safetensors"))


def test_load_model_unknown_device_raises():
    with pytest.raises(ProgripError, match="device 'abacus'"):
        weights.load_model(device="abacus")


@pytest.mark.parametrize(("version", "critic_input_count"), [("1", 21), ("2", 52)])
def test_load_model_old_version_keeps_encoder_and_decoder(model, tmp_path, version, critic_input_count):
    tensors = load_file(legacy.VERSION_2_WEIGHTS_PATH)
    tensors["critic.0.weight"] = tensors["critic.0.weight"][:, :critic_input_count].contiguous()
    save_file(tensors, tmp_path / "old", {"format": "progrip-weights", "version": version})
    weights.save_model(weights.load_model(tmp_path / "old", "cpu"), tmp_path / "saved")
    for name in ("old", "saved"):
        loaded = weights.load_model(tmp_path / name, "cpu")
        assert isinstance(loaded.encoder, PointEncoder)
        assert all(tensor.equal(tensors[key].float()) for key, tensor in loaded.state_dict().items())
        assert weights.compute_decoder_fingerprint(loaded) == weights.compute_decoder_fingerprint(model)


def test_load_model_other_segmenter_size_comes_from_header(tmp_path):
    config = SegmenterConfig(100, (8, 16, 32), (1, 1), 1, 4, 16)
    weights.save_model(ProgripModel(segmenter_config=config), tmp_path / "tiny")
    assert weights.load_model(tmp_path / "tiny", "cpu").encoder.config == config


@pytest.mark.parametrize(
    "text", ["{", "[1]", '{"widths": 1}', replace(DEFAULT_SEGMENTER_CONFIG, transformer_depth=10**9).to_json()]
)
def test_load_model_invalid_segmenter_header_raises(tmp_path, text):
    save_file({"tensor": torch.zeros(1)}, tmp_path / "weights", HEADER | {"segmenter": text})
    with pytest.raises(ProgripError, match="segmenter"):
        weights.load_model(tmp_path / "weights")


def test_decoder_fingerprint_other_decoder_differs(model):
    assert weights.compute_decoder_fingerprint(model) != weights.compute_decoder_fingerprint(ProgripModel())
