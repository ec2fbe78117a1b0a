"""The real DeepSpeed on two gloo processes. The checks themselves are in zero.py."""

import pytest

from ranks import launch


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
    launch(2, tmp_path, *checks, module="zero", DS_ACCELERATOR="cpu")
