import contextlib
import importlib.metadata
import os
import sys

import pytest
import torch
from packaging.version import Version

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=4")
if sys.platform != "win32":  # There, gloo finds the interface from the host's name.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")

with contextlib.suppress(ImportError):  # `make gpu` needs nothing but pytest.
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["numba", "foreach"])
def kernel(request, monkeypatch):
    """Runs a test once on each CPU kernel. Without Numba, the check of the plan is in Python too."""
    monkeypatch.setenv("EMAPYTREE_KERNEL", "auto" if request.param == "numba" else "foreach")
    return request.param


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    for marker in item.iter_markers("since"):
        package, version, reason = marker.args
        if Version(importlib.metadata.version(package)).release < Version(version).release:
            pytest.skip(f"before {version}, {package} {reason}")
