import jax
import pytest

from easydel.core.hypergraph import global_shared_events
from easydel.core.hypergraph.tracking.trackers import LossPlot


@pytest.fixture(autouse=True)
def _clear_events():
    yield
    for event in global_shared_events.values():
        event.clear()


@pytest.fixture
def no_plot(monkeypatch):
    """Drawing loss.png takes longer than the tiny runs that it would show."""
    monkeypatch.setattr(LossPlot, "finish", lambda self: None)


@pytest.fixture
def compilations():
    """The names of the programs that JAX compiles, or fetches from its disk cache."""
    names = []

    def listen(event, duration, fun_name="", **_):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)
