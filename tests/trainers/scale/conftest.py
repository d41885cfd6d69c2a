import functools
from types import SimpleNamespace

import pytest

from tests.trainers import tiny
from tests.trainers.scale import runs


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """The folder of the "dense" or the "expert" model."""
    sizes = {"dense": runs.DENSE, "expert": runs.EXPERT}
    return functools.cache(lambda name: tiny.write_model(tmp_path_factory.mktemp(name), **sizes[name]))


@pytest.fixture(scope="session")
def alone(tmp_path_factory, models):
    """The run of these settings on one device: its `folder`, and the `replies` that it printed."""
    done = {}

    def run(model, **settings):
        if (key := repr((model, settings))) not in done:
            folder = tmp_path_factory.mktemp("alone")
            replies = runs.train(runs.write_config(folder, models(model), **settings))
            done[key] = SimpleNamespace(folder=folder / "run", replies=replies)
        return done[key]

    return run
