import pytest

from tests.inference.llama import logits_of, write_llama


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def logits(folder):
    return logits_of(folder)
