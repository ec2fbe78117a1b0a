"""The real DeepSpeed on two gloo processes. The checks themselves are in zero.py."""

import os
from pathlib import Path

import pytest

from helpers import ROOT
from ranks import launch

FOLDERS = [ROOT, ROOT / "tests", Path(__file__).parent, os.environ.get("PYTHONPATH", ROOT)]


@pytest.mark.parametrize(
    "checks",
    [
        ("stages", "offloaded", "skipped_steps", "training_goes_on_from_a_copied_average", "refusals"),
        ("lightning", "trainer"),
        ("experts", "lightning_with_experts", "trainer_with_experts"),
    ],
    ids=lambda checks: checks[0],
)
def test_zero_agrees_with_the_average_of_its_gathered_weights(checks, tmp_path):
    launch(2, tmp_path, *checks, module="zero", DS_ACCELERATOR="cpu", PYTHONPATH=os.pathsep.join(map(str, FOLDERS)))
