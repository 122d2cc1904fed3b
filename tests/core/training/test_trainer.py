import pickle

import numpy as np
import pytest
import torch

from progrip_core.errors import ProgripError
from progrip_core.training import box_decomposition, tasks
from progrip_core.training.pseudo_labels import PseudoLabeledCloudSampler
from progrip_core.training.unsupervised import UnsupervisedConfig
from tests.fixtures.training_runs import create_trainer


@pytest.mark.slow
def test_train_time_budget_is_filled_and_learning_rate_decays(shapes, tmp_path):
    trainer = create_trainer(shapes, tmp_path)
    clock_ticks = iter(range(100))
    trainer.train(10, pause_after_seconds=4, clock=lambda: next(clock_ticks))
    assert trainer.state.progress == pytest.approx(0.4)
    trainer = create_trainer(shapes, tmp_path)
    trainer.train(12, clock=lambda: next(clock_ticks))
    assert (trainer.state.step, trainer.state.progress) == (16, 1)
    assert trainer.optimizer.optimizers[0].param_groups[0]["lr"] < 0.15 * trainer.config.peak_learning_rate


@pytest.mark.slow
def test_iterate_batches_worker_process_gives_equal_examples(shapes, tmp_path):
    in_process = create_trainer(shapes, tmp_path)
    in_worker = create_trainer(shapes, tmp_path)
    in_worker.loader_worker_count = 1
    sampler = PseudoLabeledCloudSampler(shapes, in_process.model, tmp_path)
    task = tasks.create_anchored_task(sampler, list, UnsupervisedConfig.anchored_schedule)
    pickle.dumps(task.sample_example)  # The spawn start method pickles it.
    torch.testing.assert_close(
        next(in_process.iterate_batches())[1].points, next(in_worker.iterate_batches())[1].points, rtol=0, atol=0
    )


@pytest.mark.slow
def test_train_nonfinite_gradients_are_skipped_then_raise(shapes, tmp_path):
    trainer = create_trainer(
        shapes,
        tmp_path,
        max_nonfinite_steps=3,
        loss_weights=box_decomposition.DECOMPOSITION_LOSS_WEIGHTS | {"sparsity": np.nan},
    )
    with pytest.raises(ProgripError, match=r"step 2.*finite"):
        trainer.train()
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("is_main_process", [True, False])
def test_train_step_only_rank_zero_keeps_losses(shapes, tmp_path, monkeypatch, is_main_process):
    trainer = create_trainer(shapes, tmp_path)
    monkeypatch.setattr(type(trainer.accelerator), "is_main_process", is_main_process)
    trainer.train_step(next(trainer.iterate_batches()))
    assert bool(trainer.unreported_losses) == is_main_process
