from progrip_core.training.plad.config import Tuning


def test_tuning_repr_equals_string_in_stored_checkpoints():
    assert repr(Tuning()) == (
        "Tuning(minutes=20.0, methods=('st', 'lest', 'ws'), charge=0.2, encoder=True, weights=None, device=None, "
        "precision='float32')"
    )
