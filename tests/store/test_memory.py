"""Memory goes with the last reference. The garbage collector is off throughout."""

import weakref

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from emapytree import EMAOptimizer, EMAPytree, PostHocEMA, functional

from helpers import net, run, run_script, started, without_garbage_collector
from layers import Merging, X, around, step


@pytest.fixture(autouse=True)
def no_collector(kernel):
    run(started(net()), 1)  # Importing the kernel leaves cycles of frames behind.
    torch.optim.SGD(net().parameters()).step()
    with without_garbage_collector():
        yield


def memory_of(*tensors):
    return [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]


def alive(memory):
    return sum(not storage.expired() for storage in memory)


@pytest.mark.parametrize(
    "options",
    [{}, {"overlap": True}, {"trainable_only": True}, {"dtype": "float64"}, {"ema_pytree": net}],
    ids=lambda options: ",".join(options),
)
def test_everything_goes_with_the_average_and_the_model(options):
    model = net() if "ema_pytree" in options else around(Merging)
    ema, optimizer = EMAPytree(model, schedule=0.5, **options), torch.optim.SGD(model.parameters(), 0.1)
    ema.attach(optimizer)
    for _ in range(3):
        step(model)
        optimizer.step()
        ema(X)
        with ema.swapped():
            pass
    exported = ema.export()
    memory = memory_of(
        *ema.state_dict().values(), *ema.ema_model.parameters(), *exported.parameters(), *model.parameters()
    )
    del model, ema, optimizer, exported
    assert not alive(memory)


def test_a_wrapped_optimizer_and_a_tracker_go_too(tmp_path):
    model = net()
    optimizer, tracker = EMAOptimizer(torch.optim.SGD(model.parameters(), 0.1)), PostHocEMA(model, tmp_path)
    optimizer.step()
    tracker.update()
    tracker.snapshot()
    memory = memory_of(*optimizer.ema.state_dict().values(), *tracker.state_dict().values())
    del optimizer, tracker
    assert not alive(memory)


def test_a_backup_goes_at_the_end_of_its_swap():
    ema, backups = started(net()), []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if (kwargs or {}).get("copy"):
                backups.extend(memory_of(*(result if isinstance(result, list | tuple) else [result])))
            return result

    with Watch(), ema.swapped():
        assert alive(backups) == 9
    assert not alive(backups)


@pytest.mark.parametrize("make", [torch.rand, np.random.rand])
@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"rules": {"b.*": "share"}}], ids=str)
def test_old_trees_are_not_kept(make, options):
    def tree():
        leaf = make(3)
        old.append(weakref.ref(leaf))
        return {"a": leaf, "b": [make(3)]}

    old, states = [], []
    ema, state = started(tree(), **options), functional.init(tree())
    for _ in range(20):
        ema.update(tree())
        assert ema.ema_pytree["a"].shape == (3,)
        state = functional.update(state, tree())
        states.append(weakref.ref(state["average"]["a"]))
    assert sum(ref() is not None for ref in old) <= 2 and sum(ref() is not None for ref in states) == 1


@pytest.mark.parametrize("kernel", ["numba"], indirect=True)
def test_a_backend_without_addresses_is_not_taken_to_share_memory(kernel):
    """The lazy backend can be set up only once in a process, and its pointers are all 0."""
    assert run_script("average_lazy_tensors").splitlines() == ["[2.0, 1.0]"] * 2
