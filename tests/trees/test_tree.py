import collections
import dataclasses
import itertools
import types

import numpy as np
import optree
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils import _pytree

from emapytree import EMAPytree

from helpers import close, copied, net, same, shift, started

pytestmark = pytest.mark.usefixtures("kernel")
Point = collections.namedtuple("Point", "w label")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    w: torch.Tensor
    label: str = "x"


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class Box:
    def __init__(self, w):
        self.w = w


class TorchBox(Box): ...


class OptreeBox(Box): ...


_pytree.register_pytree_node(TorchBox, lambda box: ([box.w], None), lambda items, _: TorchBox(*items))
optree.register_pytree_node(
    OptreeBox,
    lambda box: ([box.w], None, ["w"]),
    lambda _, items: OptreeBox(*items),
    namespace="emapytree",
)


def tensordict(w):
    return pytest.importorskip("tensordict").TensorDict({"inner": {"w": w}, "label": "x"}, [])


CONTAINERS = {
    "": (lambda w: w, lambda tree: tree),
    "a.0.1": (lambda w: {"z": None, "a": [(3, w)]}, lambda tree: tree["a"][0][1]),
    "w#namedtuple": (lambda w: Point(w, "x"), lambda tree: tree.w),
    "w#dataclass": (Record, lambda tree: tree.w),
    "w#namespace": (lambda w: types.SimpleNamespace(w=w), lambda tree: tree.w),
    "w#attributes": (lambda w: AttributeDict(w=w), lambda tree: tree.w),
    "w#userdict": (lambda w: collections.UserDict(w=w), lambda tree: tree["w"]),
    "w#ordered": (lambda w: collections.OrderedDict(w=w), lambda tree: tree["w"]),
    "w#default": (lambda w: collections.defaultdict(list, w=w), lambda tree: tree["w"]),
    "w#proxy": (lambda w: types.MappingProxyType({"w": w}), lambda tree: tree["w"]),
    "w#optree": (OptreeBox, lambda tree: tree.w),
    "0#torch": (TorchBox, lambda tree: tree.w),
    "0#deque": (lambda w: collections.deque([w]), lambda tree: tree[0]),
    "inner.w#tensordict": (tensordict, lambda tree: tree["inner", "w"]),
}


@pytest.mark.parametrize("label", CONTAINERS)
def test_containers_are_averaged_and_come_back_as_their_own_type(label):
    build, read = CONTAINERS[label]
    tree = build(torch.zeros(2))
    ema = started(tree)
    view = ema.ema_pytree
    read(tree).add_(2)
    ema.update()
    same(ema.weights(), {label.partition("#")[0]: torch.ones(2)})
    assert type(view) is type(tree)
    assert (read(view).tolist(), read(tree).tolist()) == ([1, 1], [2, 2])


def test_modules_and_arrays_inside_containers_are_averaged():
    model, array = nn.Linear(1, 1), np.zeros(2)
    ema, before = started({"nets": [model], "stats": Record(array), "lr": 0.1}), copied(model)
    shift(model, 2)
    array += 2
    ema.update()
    view = ema()
    close(view["nets"][0], {key: value + 1 for key, value in before.items()})
    assert (view["stats"].w.tolist(), view["lr"], list(view)) == ([1, 1], 0.1, ["nets", "stats", "lr"])


def test_iterators_are_listed_once():
    model = nn.Linear(1, 1)
    trees = [model.parameters(), model.named_parameters(), {"net": model.parameters()}, model.state_dict().values()]
    averages, before = list(map(started, trees)), copied(model)
    model.weight.data = model.weight.data.clone().add_(2)
    for ema, path in zip(averages, ["0", "weight", "net.0"]):
        ema.update()
        torch.testing.assert_close(ema.weights()[path], before["weight"] + 1)
    assert list(averages[3].weights()) == ["0", "1"]
    with pytest.raises(TypeError, match="'counter' is an iterator"):
        EMAPytree({"w": torch.ones(1), "counter": itertools.count()})


@pytest.mark.parametrize("tree", [Box(torch.ones(1)), Box({"deep": [Box(np.ones(1))]}), {torch.ones(1)}])
def test_an_unknown_object_with_tensors_is_refused_unless_shared(tree):
    with pytest.raises(TypeError, match=r"'a\.b' is a .*register_pytree_node.*namespace='emapytree'"):
        EMAPytree({"w": torch.ones(1), "a": {"b": tree}})
    assert started({"w": torch.ones(1), "b": tree}, rules={"b": "share"})()["b"] is tree


@pytest.mark.parametrize("tree", [{}, None, {"loss": 0.5}, nn.ReLU(), iter([])])
def test_a_tree_without_arrays_is_refused(tree):
    with pytest.raises(ValueError, match="no arrays"):
        EMAPytree(tree)


def test_cycles_and_colliding_paths_are_refused():
    one, cycle = torch.ones(1), {"w": torch.ones(1), "inner": []}
    cycle["inner"].append(cycle)
    cases = [
        (cycle, r"'inner\.0' contains itself"),
        ({1: one, "1": one}, "'1'"),
        ({"a.b": one, "a": {"b": one}}, "a.b"),
    ]
    for tree, match in cases:
        with pytest.raises(ValueError, match=match):
            EMAPytree(tree)


@pytest.mark.parametrize("wrap", [lambda x: [x], nn.Sequential])
def test_nesting_works_up_to_the_limit_and_is_refused_past_it(wrap):
    tree = nn.Linear(1, 1)
    for _ in range(99):
        tree = wrap(tree)
    assert type(started(tree).ema_pytree) is type(tree)
    for _ in range(5000 if isinstance(tree, list) else 1):
        tree = wrap(tree)
    with pytest.raises(ValueError, match="100 levels"):
        EMAPytree(tree)


def test_wrappers_leave_no_trace_in_paths():
    model = net()
    keys = list(model.state_dict())
    ema = started(model)
    model[0] = checkpoint_wrapper(model[0])
    ema.update(torch.compile(model, backend="eager"))
    assert list(ema.weights()) == list(ema.ema_pytree.state_dict()) == keys
    torch.testing.assert_close(ema(torch.ones(2, 3)), model.eval()(torch.ones(2, 3)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_is_averaged():
    model = torch.jit.script(nn.Linear(1, 1))
    ema, before = started(model), copied(model)
    view = ema.ema_pytree
    shift(model, 2)
    ema.update()
    torch.testing.assert_close(view(torch.zeros(1)), before["bias"] + 1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("whole", [True, False])
def test_a_traced_module_is_averaged(whole):
    x = torch.zeros(1)
    traced = torch.jit.trace(nn.Sequential(nn.Linear(1, 1)), x)
    model = traced if whole else nn.Sequential(traced)
    ema, before = started(model), model(x).detach()
    view = ema.ema_pytree
    shift(model, 2)
    ema.update()
    for averaged in (view, ema, ema.export()):
        torch.testing.assert_close(averaged(x), before + 1)
    with ema.swapped():
        torch.testing.assert_close(model(x), before + 1)
    torch.testing.assert_close(model(x), before + 2)


def test_an_average_inside_its_own_model_is_skipped():
    model = nn.Linear(1, 1)
    model.ema = EMAPytree(model)
    model.ema.update()
    assert list(model.ema.weights()) == list(model.ema.ema_pytree.state_dict()) == ["weight", "bias"]
    model.load_state_dict(model.state_dict())


def test_a_growing_cache_is_not_tracked():
    model = nn.Linear(1, 1)
    model.register_buffer("cache", torch.zeros(1), persistent=False)
    ema = started(model)
    model.cache = torch.zeros(9)
    ema.update()
    assert list(ema.weights()) == ["weight", "bias"]


def test_a_lazy_module_needs_a_forward_first():
    model = nn.LazyLinear(2)
    with pytest.raises(ValueError, match=r"'weight'.*forward"):
        EMAPytree(model)
    model(torch.ones(3))
    same(started(model).weights(), model)


@pytest.mark.filterwarnings("ignore:.*(prototype|deprecated)")
@pytest.mark.parametrize(
    ("make", "match"),
    [
        (lambda: torch.ones(2, device="meta"), "meta"),
        (lambda: torch.ones(2).to_sparse(), "sparse"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8), "quantized"),
        (lambda: torch.nested.nested_tensor([torch.ones(2)]), "nested"),
        (lambda: torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged), "nested"),
        (lambda: np.ma.ones(2), "masked"),
    ],
)
def test_unsupported_leaves_are_refused_by_path_at_construction_and_later(make, match):
    with pytest.raises((TypeError, ValueError), match=f"'odd'.*{match}"):
        EMAPytree({"odd": make()})
    tree = {"odd": torch.ones(2)}
    ema = started(tree)
    tree["odd"] = make()
    with pytest.raises((TypeError, ValueError), match=f"'odd'.*{match}"):
        ema.update()


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_layer_is_not_silently_left_out():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2)))
    with pytest.raises(TypeError, match="_packed_params"):
        EMAPytree(model)


def test_expanded_overlapping_strided_and_empty_leaves():
    base = torch.zeros(6)
    tree = {"wide": base[:1].expand(3, 2), "a": base[:4], "b": base[2:], "gaps": base[::2], "none": base[:0]}
    ema = started(tree)
    base += 4
    ema.update()
    same(ema.weights(), {key: torch.full(value.shape, 2.0) for key, value in tree.items()})
    with ema.swapped():
        assert base.tolist() == [2] * 6
    ema.copy_to(keep=0.5)
    assert base.tolist() == [3] * 6


def test_a_plain_tensor_subclass_is_averaged_and_followed():
    class Tagged(torch.Tensor): ...

    leaf = torch.zeros(2).as_subclass(Tagged)
    ema = started({"w": leaf})
    leaf.data = torch.full((2,), 2.0)
    ema.update()
    assert ema.weights()["w"].tolist() == [1, 1]
