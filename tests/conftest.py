import os

import hypothesis
import jax
import pytest

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("seeded")

# For the tests marked several_devices. Arrays go to the first device unless they are sharded.
jax.config.update("jax_num_cpu_devices", int(os.environ.get("JAX_NUM_CPU_DEVICES", "4")))


@pytest.fixture(autouse=True)
def _precision(request):
    """Tests run with float64 enabled, unless they are marked to run at JAX's default."""
    with jax.enable_x64(request.node.get_closest_marker("default_precision") is None):
        yield


@pytest.fixture
def compilations():
    events = []

    def listen(name, *_, **__):
        events.extend([name] * name.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
