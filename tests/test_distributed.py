"""Real gloo processes on loopback. The checks themselves are in ranks.py."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers import python

TWO = ["fsdp", "offload_and_overlap", "tensor_parallel", "sharded_teacher", "full_state_into_shards", "ddp", "fsdp1"]


def launch(count, folder, *checks):
    code = "import runpy; runpy.run_module('ranks', run_name='__main__')"
    with ThreadPoolExecutor(count) as pool:
        runs = [pool.submit(python, code, rank, count, folder, *checks) for rank in range(count)]
    # The rank that failed first takes the others down, so every error is shown.
    assert not (errors := [str(run.exception()) for run in runs if run.exception()]), "\n".join(errors)
    for run in runs:
        assert [line for line in run.result().splitlines() if line in checks] == list(checks)


def test_two_ranks_agree_with_a_single_process(tmp_path):
    launch(2, tmp_path, *TWO, "snapshots")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_four_ranks_and_a_checkpoint_that_loads_on_three_and_on_one(tmp_path):
    import ranks

    launch(4, tmp_path, "hsdp", "nonfinite", "save")
    launch(3, tmp_path, "load")
    ranks.load(tmp_path, build=ranks.mlp)
