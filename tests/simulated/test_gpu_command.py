"""benchmarks/gpu.py, shrunk, so that it is not first run where time is scarce."""

import subprocess
import sys
import types

import pytest

import gpu
import peers
import timing
import workloads
from helpers import run_script


@pytest.fixture
def shrunk(machine, monkeypatch):
    large = workloads.in_three_precisions("Large", lambda: workloads.transformer(1, 64))
    sizes = {"LARGE": large, "SMALL": [], "BATCH": (1, 2, 64), "COPIED_BYTES": 2**10}
    for name, value in sizes.items():
        monkeypatch.setattr(gpu, name, value)
    monkeypatch.setattr(gpu, "interleaved", lambda calls, rounds, sync: timing.interleaved(calls, 1, 0, sync))
    monkeypatch.setattr(gpu, "gc", types.SimpleNamespace(collect=lambda: None))
    # The simulation does not follow `with torch.device(...)`.
    monkeypatch.setattr(workloads.Workload, "model", lambda self, device: self.build().to(device, self.live))


def rows(printed):
    return [line.strip("| ").split(" | ") for line in printed.splitlines() if line.startswith("| Large")]


def test_every_table_is_filled_beside_timm(shrunk, monkeypatch, capsys):
    monkeypatch.setattr(peers, "PEERS", {"timm": peers.PEERS["timm"]})
    monkeypatch.setattr(peers.timm_ema(), "_sr_generator", lambda self, device: None)  # None is simulated.
    assert gpu.main(["--no-tests"]) == 0
    found = rows(capsys.readouterr().out)
    assert [len(row) for row in found] == [8, 8, 8, 6, 5]
    assert [row.count("-") for row in found] == [0, 0, 1, 0, 0]  # A plain loop cannot average in bfloat16.


def test_absent_peers_are_named_and_failed_tests_are_the_exit_status(shrunk, monkeypatch, capsys):
    monkeypatch.setattr(subprocess, "run", lambda command, cwd: types.SimpleNamespace(returncode=1))
    for package in gpu.PACKAGES.values():
        monkeypatch.setitem(sys.modules, package, None)
    assert gpu.main(["update"]) == 1
    printed = capsys.readouterr().out
    assert "left out: timm, ema-pytorch, diffusers, torch-ema" in printed
    assert rows(printed)[0][6].endswith(("(hand-written)", "(AveragedModel)"))  # torch has both.


def test_a_peer_that_fails_is_named_and_left_out(shrunk, monkeypatch, capsys):
    monkeypatch.setattr(peers, "PEERS", {"timm": lambda model: None})
    assert gpu.main(["update", "--no-tests"]) == 0
    printed = capsys.readouterr()
    assert "timm failed" in printed.err
    assert [row[5] for row in rows(printed.out)] == ["-"] * 3


def test_the_command_and_its_tests_import_no_optional_package():
    assert run_script("gpu_command_without_extras", gpu.ROOT / "benchmarks") == "timm"
