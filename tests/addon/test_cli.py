"""The flags of `progrip convert`."""

import pytest

from progrip_blender import cli
from progrip_blender.batch import runner


@pytest.fixture
def parse_config(monkeypatch, tmp_path):
    """A function from flags to the `ConversionConfig` that the command runs with."""
    configs = []

    def record_config(inputs, output_directory, config, **options):
        configs.append(config)
        return 0

    def parse_flags(*flags):
        assert cli.main(["convert", "model.obj", "--out", str(tmp_path), *flags]) == 0
        return configs.pop()

    monkeypatch.setattr(runner, "convert_batch", record_config)
    return parse_flags


@pytest.mark.parametrize(
    ("flags", "expected"),
    [([], (True, True)), (["--cap"], (True, True)), (["--no-cap"], (False, True)), (["--no-link"], (True, False))],
)
def test_convert_cap_and_link_flags_set_the_settings_and_the_fingerprint(parse_config, flags, expected):
    config = parse_config(*flags)
    assert (config.settings.cap, config.settings.link) == expected
    assert (config.compute_fingerprint() == parse_config().compute_fingerprint()) == all(expected)
