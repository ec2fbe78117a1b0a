"""Real gloo processes on loopback. The checks themselves are in ranks.py and trainers.py."""

import pytest

import ranks
from ranks import launch

pytestmark = pytest.mark.slow

DTENSORS = ["fsdp", "offload_and_overlap", "tensor_parallel", "sharded_teacher", "full_state_into_shards"]


def test_two_ranks_agree_with_a_single_process(tmp_path):
    launch(2, tmp_path, *DTENSORS, "parts_of_a_sharded_model", "foreign_shard", "ddp", "snapshots")


def test_emamodel_names_the_remedy_for_gathered_parameters(tmp_path):
    launch(2, tmp_path, "emamodel_with_gathered_parameters")


def test_ranks_with_different_weights_resume_exactly_or_fail_aloud(tmp_path):
    checks = "pipeline", "pipeline_with_distinct_paths", "split_by_hand", "replicas_save_as_they_like"
    launch(2, tmp_path, *checks, module="stages")


def test_fsdp_agrees_with_the_average_of_its_gathered_weights(tmp_path):
    launch(2, tmp_path, "fsdp2", "fsdp1", "fsdp1_channels_last_and_snapshots")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_four_ranks_and_a_checkpoint_that_loads_on_three_and_on_one(tmp_path):
    launch(4, tmp_path, "hsdp", "nonfinite", "save", "fsdp1_hybrid")
    launch(3, tmp_path, "load", "fsdp1_loads_what_other_ranks_saved")
    ranks.load(tmp_path, build=ranks.mlp)


def test_lightning_and_the_trainer_resume_and_ship_under_fsdp(tmp_path):
    launch(2, tmp_path, "lightning_fsdp2", "lightning_fsdp1", "trainer_ddp", "trainer_fsdp", module="trainers")


def test_comparing_under_ddp_gives_the_metrics_of_separate_runs(tmp_path):
    launch(2, tmp_path, "comparing_under_ddp", module="trainers")
