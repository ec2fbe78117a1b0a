"""Each probe of the guard notices each kind of change, wherever it is, and nothing else."""

import pytest
import torch

from emapytree._guard import choice, compiled, plain

PROBES = [plain.Probe, plain.QuickProbe, compiled.Probe]
SHAPES = [(), (0, 3), (4,), (2, 3, 1, 2)] * 10
CHANGES = {
    "rebound": lambda tree, key: tree.update({key: tree[key].detach()}),
    "removed": lambda tree, key: tree.pop(key),
    "renamed": lambda tree, key: tree.update(other=tree.pop(key)),
    "moved": lambda tree, key: tree[key].set_(tree[key].clone()),
    "freed": lambda tree, key: tree[key].untyped_storage().resize_(0),
    "transposed": lambda tree, key: tree[key].transpose_(0, 3),
    "with another dimension": lambda tree, key: tree[key].unsqueeze_(4),
    "with a dimension less": lambda tree, key: tree[key].squeeze_(2),
    "reinterpreted": lambda tree, key: setattr(tree[key], "data", tree[key].view(torch.int32)),
}


def watched(probe_class, private=()):
    tree = {f"w{index}": torch.zeros(shape) for index, shape in enumerate(SHAPES)}
    entries = plain.Entries([tree] * len(tree), list(tree), list(tree.values()))
    return tree, probe_class(entries, [tree], list(tree.values()), list(private))


@pytest.mark.parametrize("probe_class", PROBES)
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("key", ["w3", "w39"])
def test_a_change_is_noticed(probe_class, change, key):
    tree, probe = watched(probe_class)
    assert probe.holds()
    CHANGES[change](tree, key)
    assert not probe.holds()


@pytest.mark.parametrize("probe_class", PROBES)
def test_new_values_another_order_and_another_mode_are_no_change(probe_class):
    tree, probe = watched(probe_class)
    tree["w2"] += 1
    tree["w0"] = tree.pop("w0")
    with torch.autocast("cpu"):
        assert probe.holds()


@pytest.mark.parametrize("probe_class", PROBES)
def test_a_private_tensor_that_is_moved_through_an_alias_is_noticed(probe_class):
    private = torch.zeros(5)
    _, probe = watched(probe_class, [private])
    private.detach().share_memory_()
    assert not probe.holds()


def test_a_probe_that_misses_a_change_is_not_used(monkeypatch, request):
    choice._works.cache_clear()
    request.addfinalizer(choice._works.cache_clear)
    monkeypatch.setattr(compiled.Probe, "holds", lambda self: True)
    assert choice.quickest_probe() is plain.QuickProbe
