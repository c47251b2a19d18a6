"""Two processes, joined by ``jax.distributed`` on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.devices.common import X, Y
from tests.devices.host import models


@pytest.mark.slow
def test_two_processes_with_half_the_rows_each_get_the_models_of_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    # A proxy would be asked for the coordinator too.
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")} | {"JAX_PLATFORMS": "cpu"}
    command, files = [sys.executable, "-m", "tests.devices.host", coordinator], [tmp_path / "0.npz", tmp_path / "1.npz"]
    hosts = [subprocess.Popen([*command, f.stem, f], cwd=Path(__file__).parents[2], env=environment) for f in files]
    try:
        assert [host.wait(timeout=300) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()

    for name, expected in models(X, Y).items():
        for file in files:
            np.testing.assert_allclose(np.load(file)[name], expected, atol=1e-7, equal_nan=False)
