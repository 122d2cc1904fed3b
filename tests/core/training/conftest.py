import pytest
import torch

from progrip_core.data.dataset import prepare_dataset
from progrip_core.training.unsupervised import UnsupervisedConfig, train_unsupervised
from tests.fixtures.training_shapes import create_table_mesh


@pytest.fixture(scope="module", autouse=True)
def single_thread():
    """Here and in child processes. On several threads two runs can differ in the last bit."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    (directory := tmp_path_factory.mktemp("unsupervised") / "tables").mkdir()
    for height in (0.4, 0.5):
        create_table_mesh(height).export(directory / f"{height}.obj")
    return directory


@pytest.fixture(scope="module")
def shapes(directory):
    return prepare_dataset(directory, directory.parent / "cache", job_count=1)


@pytest.fixture(scope="module")
def unsupervised_config(directory, shapes):
    return UnsupervisedConfig(
        step_count=16, slots=(3, 4), batch_size=1, device="cpu", job_count=1, cache_directory=directory.parent / "cache"
    )


@pytest.fixture(scope="module")
def paper_weights(directory, unsupervised_config):
    train_unsupervised(directory, output_path := directory.parent / "paper.safetensors", unsupervised_config)
    return output_path
