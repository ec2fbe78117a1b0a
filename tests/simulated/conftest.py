import gc
import importlib.util
from pathlib import Path

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["*"]


@pytest.fixture
def machine(monkeypatch):
    """A simulated machine with GPUs. The test fails if it leaves a race or an early free behind."""
    from emapytree._base import memory
    from emapytree._kernels import cuda, staging

    import device
    import launch
    import test_cuda

    monkeypatch.setattr(test_cuda, "WIDTH", 600)
    monkeypatch.setattr(staging, "BUFFER_BYTES", 2**18)
    monkeypatch.setattr(memory, "_CHECKSUM_PIECE", 2**15)
    with device.simulated() as machine:
        monkeypatch.setattr(cuda, "kernel", launch.Kernel(machine))
        yield machine
        gc.collect(1)
    assert not sorted(set(machine.faults))


@pytest.fixture
def mutated(tmp_path):
    """Gives a copy of a module of the package in which some text is replaced."""

    def load(module, old, new):
        source, path = Path(module.__file__).read_text(), tmp_path / "mutated.py"
        assert source.count(old) == 1
        path.write_text(source.replace(old, new))
        spec = importlib.util.spec_from_file_location(module.__name__, path)
        copy = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(copy)
        return copy

    return load
