from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest

from progrip_core.errors import ProgripError
from progrip_core.models import weights
from progrip_core.training.plad.checkpoint import PladCheckpoint
from progrip_core.training.plad.loop import PladState, ProgramScore


@pytest.mark.slow
def test_checkpoint_round_trip_restores_state_and_rejects_other_run(tmp_path, search_result):
    model = deepcopy(weights.load_model(device="cpu"))
    path = tmp_path / "run"
    state = PladState(
        9.0,
        2.0,
        {3: (search_result, ProgramScore(99, 2))},
        {3: 0},
        [(1.0, ProgramScore(90, 4))],
        deepcopy(model.state_dict()),
    )
    model.generator.spread.bias.data += 1e-6
    PladCheckpoint(path, "one").save(state, model)
    restored_model = deepcopy(weights.load_model(device="cpu"))
    restored = PladCheckpoint(path, "one").restore(restored_model)
    assert replace(restored, best_programs={}, best_state_dict={}) == replace(
        state, best_programs={}, best_state_dict={}
    )
    np.testing.assert_array_equal(restored.best_programs[3][0].parts[0].latent, search_result.parts[0].latent)
    assert restored_model.generator.spread.bias.equal(model.generator.spread.bias)
    with pytest.raises(ProgripError, match="other shapes"):
        PladCheckpoint(path, "another").restore(restored_model)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ProgripError, match="Remove it"):
        PladCheckpoint(path, "one").restore(restored_model)
