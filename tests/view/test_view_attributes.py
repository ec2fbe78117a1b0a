"""What is not averaged follows the live module when it changes there."""

import collections
import dataclasses
import random
import threading
import types

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn.utils import parametrizations

from helpers import copied, run, started
from layers import X


class Tempered(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.temperature, self.scale, self.activation = 1.0, torch.ones(()), torch.tanh
        self.config, self.gains, self.chosen = types.SimpleNamespace(shift=0.0), {"a": 1.0}, [self.bias]

    def forward(self, x):
        output = self.activation(super().forward(x)) * self.scale / self.temperature
        return sum(self.gains.values()) * output + self.config.shift + sum(self.chosen) + getattr(self, "late", 0)


CHANGES = [
    "layer.temperature /= 10",
    "layer.scale.mul_(2)",
    "layer.scale = layer.scale + 1",
    "layer.activation = torch.relu if layer.activation is torch.tanh else torch.tanh",
    "layer.config.shift += 1",
    "layer.config = types.SimpleNamespace(shift=layer.config.shift + 1)",
    "layer.gains['a'] *= 2",
    "layer.gains[len(layer.gains)] = 1.0",
    "layer.chosen.append(layer.bias)",
    "delattr(layer, 'late') if hasattr(layer, 'late') else setattr(layer, 'late', 5)",
]


@pytest.mark.parametrize("change", CHANGES)
def test_every_way_of_reading_agrees_after_training_changes_an_attribute(change):
    model = nn.Sequential(Tempered())
    ema, layer = started(model), model[0]
    held = ema.ema_model
    run(ema, 1)
    for read in (lambda: ema(X), lambda: (ema.update(), held(X))[1], lambda: ema(X)):
        before = held(X)
        exec(change, {"layer": layer, "torch": torch, "types": types})
        found = read()
        with ema.swapped():
            torch.testing.assert_close([found, ema.export()(X)], [model(X)] * 2)
        assert not torch.allclose(found, before)


def test_what_is_set_on_the_view_stays_there_until_the_live_module_changes_it():
    model = Tempered()
    ema = started(model)
    view = ema.ema_model
    view.temperature, view.config.shift = 0.04, 3.0
    model.gains["a"] = 2.0
    model.eval(), view.train()
    run(ema, 1)
    assert (view.temperature, view.config.shift, view.gains, view.training) == (0.04, 3.0, {"a": 2.0}, True)
    assert (model.temperature, model.config.shift) == (1.0, 0.0)
    model.temperature = 0.5
    assert ema.ema_model.temperature == 0.5


def test_what_cannot_be_copied_or_was_computed_from_the_raw_weights_stops_no_update():
    model = Tempered()
    ema = started(model)
    view = ema.ema_model
    model.lock, model.last_output = threading.Lock(), model(X)
    run(ema, 1)
    assert view.lock is model.lock and not hasattr(view, "last_output")


def test_a_supplied_teacher_keeps_its_own_attributes():
    model, teacher = Tempered(), Tempered()
    ema = started(model, ema_pytree=teacher)
    model.temperature = 0.1
    run(ema, 1)
    assert teacher.temperature == 1


def test_a_number_in_a_tree_of_containers_follows_at_the_next_read():
    tree = {"w": torch.zeros(1), "lr": 0.1}
    ema = started(tree)
    assert ema.ema_pytree["lr"] == 0.1
    ema.update({"w": torch.ones(1), "lr": 0.01})
    assert ema.ema_pytree == {"w": 0.5, "lr": 0.01}


@dataclasses.dataclass
class Sharpen:
    t: float = 1

    def __call__(self, x):
        return x / self.t


@dataclasses.dataclass(slots=True)
class Slotted:
    t: float = 1


@dataclasses.dataclass(slots=True)
class Derived(Slotted):
    other: int = 0


@pytest.mark.parametrize(
    ("holder", "change", "read"),
    [
        ("torch.tensor(1.0)", "m.held.data.fill_(2)", "m.held"),
        ("torch.tensor(1.0)", "m.held.data = torch.tensor(2.0)", "m.held"),
        ("[{'t': 1}]", "m.held[0]['t'] = 2", "m.held[0]['t']"),
        ("([1],)", "m.held[0][0] = 2", "m.held[0][0]"),
        ("[torch.ones(3)]", "m.held[0].fill_(2)", "m.held[0][1]"),
        ("collections.deque([1], 1)", "m.held.append(2)", "m.held[0]"),
        ("torch.ones(3)", "m.held.data[1] = 2", "m.held[1]"),
        ("np.ones(3)", "m.held[1] = 2", "m.held[1]"),
        ("Sharpen()", "m.held.t = 2", "m.held.t"),
        ("[Sharpen(), Sharpen()]", "m.held[1].t = 2", "m.held[1].t"),
        ("({'first': Sharpen()},)", "m.held[0]['first'].t = 2", "m.held[0]['first'].t"),
        ("Derived()", "m.held.t = 2", "m.held.t"),
        ("{'stages': [Slotted()]}", "m.held['stages'][0].t = 2", "m.held['stages'][0].t"),
    ],
)
def test_a_change_within_an_attribute_is_followed(holder, change, read):
    names = {**globals(), "collections": collections, "np": np, "m": nn.Linear(1, 1)}
    names["m"].held = eval(holder, names)
    ema = started(names["m"])
    view = ema.ema_model
    exec(change, names)
    ema.update()
    assert eval(read, {"m": view}) == 2


def test_a_scheduler_in_a_list_is_followed_without_a_copy_of_its_optimizer_at_each_step():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    model.schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]
    ema = started(model)
    first = ema.ema_model.schedulers[0].optimizer
    for _ in range(3):
        optimizer.step(), model.schedulers[0].step(), ema.update()
    (scheduler,) = ema.ema_model.schedulers
    assert scheduler.last_epoch == 3 and scheduler.optimizer is first is not optimizer


class Positions(nn.Linear):
    """Caches a table for the last size of grid: as an attribute, a buffer or an item of a dict."""

    def __init__(self, place):
        super().__init__(2, 2)
        self.height, self.width, self.temperature, self.cache, self.place = 0, 0, 1.0, {}, place
        if place == "buffer":
            self.register_buffer("table", None, persistent=False)

    def forward(self, x):
        if (self.height, self.width) != x.shape[:2]:
            self.height, self.width = x.shape[:2]
            table = torch.cartesian_prod(torch.arange(self.height), torch.arange(self.width)).float()
            self.cache.update(table=table) if self.place == "dict" else setattr(self, "table", table)
        table = self.cache["table"] if self.place == "dict" else self.table
        return super().forward(x.flatten(0, 1) + table) / self.temperature


@pytest.mark.parametrize("place", ["attribute", "buffer", "dict"])
@pytest.mark.parametrize("seed", range(3))
def test_a_cache_stays_with_its_sizes_whichever_crops_student_and_teacher_see(place, seed):
    choices = random.Random(seed)
    crops = [torch.rand(*size, 2) for size in ((4, 6), (6, 4), (2, 3))]
    model, fresh = Positions(place), Positions(place)
    model(crops[0])
    ema = started(model)
    held = ema.ema_model
    held.temperature = fresh.temperature = 0.5
    for _ in range(40):
        for crop in choices.choices(crops, k=choices.randrange(4)):
            model(crop)
        run(ema, 1)
        fresh.load_state_dict(ema.weights())
        for crop in choices.choices(crops, k=choices.randrange(3)):
            torch.testing.assert_close(choices.choice([ema, held])(crop), fresh(crop))


def test_assigning_an_equal_value_to_the_live_module_leaves_the_view_its_own():
    model = Tempered()
    model.active = ["default"]
    ema = started(model)
    view = ema.ema_model
    view.active, view.temperature = ["other"], 0.04
    model.active, model.temperature = ["default"], model.temperature + 0
    run(ema, 1)
    assert (view.active, view.temperature) == (["other"], 0.04)
    model.active.append("third")
    assert ema.ema_model.active == ["default", "third"]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("change", ["model.to('cpu')", "model.load_state_dict(copied(model), assign=True)"])
def test_what_a_module_leaves_out_of_its_copies_stays_in_the_view(kind, change):
    model, fresh = kind(3, 3), kind(3, 3)
    ema = started(model)
    ema(X)
    exec(change, {"model": model, "copied": copied})
    run(ema, 1)
    fresh.load_state_dict(ema.weights())
    torch.testing.assert_close(ema(X), fresh(X))


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("has_graph", [False, True])
@pytest.mark.parametrize(
    "constrain",
    [parametrizations.orthogonal, parametrizations.weight_norm, parametrizations.spectral_norm, nn.utils.weight_norm],
)
def test_a_held_view_of_a_parametrized_rnn_stays_the_average(constrain, has_graph):
    model, fresh = (constrain(nn.LSTM(3, 3), "weight_hh_l0") for _ in range(2))
    ema = started(model)
    held = ema.ema_model
    for step in range(3):
        with torch.set_grad_enabled(has_graph):
            raw = model.eval()(X)
        model.note = step
        held(X)
        torch.testing.assert_close(model(X), raw)
        run(ema, 1)
        fresh.load_state_dict(ema.weights())
        torch.testing.assert_close(held(X), fresh.eval()(X))
        assert held.note == step


def test_a_model_with_metrics_has_a_view_that_leaves_them_alone():
    model = Tempered()
    model.mean, model.all = torchmetrics.MeanMetric(), torchmetrics.CatMetric()
    model.mean.register_buffer("unsaved", torch.zeros(1), persistent=False)
    ema = started(model)
    held = ema.ema_model
    for step in range(4):
        model.mean(float(step)), model.all.update(float(step)), model.mean.unsaved.fill_(step)
        model.temperature += 1
        run(ema, 1)
        assert held.mean.compute() == step / 2 and held.mean.unsaved == step
        held.mean.update(100.0), held.all.update(100.0)
        torch.testing.assert_close(held(X), ema.export()(X))
    assert model.mean.compute() == 1.5 and model.all.compute().tolist() == [0, 1, 2, 3]


def test_an_update_that_has_moved_the_average_is_counted_even_if_the_view_fails():
    class Failing(nn.Linear):
        def train(self, mode=True):
            if failures:
                raise failures.pop()
            return super().train(mode)

    failures, model = [], Failing(3, 3)
    ema = started(model)
    ema(X)
    before = ema.weights()["bias"].clone()
    failures.append(MemoryError())
    with pytest.raises(MemoryError):
        run(ema, 1)
    torch.testing.assert_close(ema.weights()["bias"], (before + model.bias) / 2)
    assert ema.step == 2


def test_a_string_in_a_plain_tree_is_followed():
    tree = {"w": torch.ones(1), "mode": "a"}
    ema = started(tree)
    assert ema.ema_pytree["mode"] == "a"
    tree["mode"] = "b"
    assert ema.ema_pytree["mode"] == "b"


def test_the_view_of_a_dict_that_holds_its_own_average_is_built_once():
    tree = {"w": torch.ones(1)}
    ema = tree["ema"] = started(tree)
    assert ema.ema_pytree is ema.ema_pytree


def test_a_parent_that_calls_the_average_can_be_exported():
    class Parent(nn.Module):
        def forward(self, x):
            return self.ema(x)

    parent = Parent()
    parent.ema = started(Tempered())
    parent(X), run(parent.ema, 1)
    torch.testing.assert_close(torch.export.export(parent, (X,)).module()(X), parent(X))
