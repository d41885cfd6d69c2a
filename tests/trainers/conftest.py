import pytest

from tests.trainers import tiny


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("llama"))
