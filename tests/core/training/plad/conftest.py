import pytest

from progrip_core.data.dataset import prepare_dataset
from progrip_core.training.plad import finetune
from tests.fixtures.finetuning import create_domain
from tests.fixtures.training_shapes import create_table_mesh


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tables")
    for height in (0.4, 0.5):
        create_table_mesh(height).export(directory / f"table{height}.obj")
    return prepare_dataset(directory, tmp_path_factory.mktemp("cache"), job_count=1)


@pytest.fixture(scope="session")
def shape(shapes):
    return finetune.SampledShapeCache.from_dataset(shapes)[1]


@pytest.fixture(scope="session")
def shared_domain():
    return create_domain()


@pytest.fixture(scope="session")
def search_result(shared_domain, shape):
    return shared_domain.infer_program(shape, "search")
