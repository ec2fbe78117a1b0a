"""What `compat.EMA` is told to ignore may be anything that ema-pytorch lets it be."""

import copy
import pickle

import ema_pytorch
import pytest
import torch
from torch import nn

from emapytree.compat import EMA

from helpers import close, net, shift

OPTIONS = {"beta": 0.5, "min_value": 0.5, "update_after_step": 0, "update_every": 1}


def with_graph(adjacency, persistent=True):
    model = nn.ModuleDict({"net": net()})
    model.register_buffer("graph", adjacency, persistent)
    return model


def encoder(**others):
    return nn.ModuleDict({"net": net(), **others})


def add_head(model):
    model["head"] = nn.Linear(2, 2)


def resize_head(model):
    model["head"] = nn.Linear(2, 5)


SPARSE, HEAD = torch.eye(3).to_sparse(), {"ignore_startswith_names": {"head."}}
# Each has the model, its teacher, the options, and what is done to the model in the middle of the run.
CASES = {
    "sparse": lambda: (with_graph(SPARSE.clone()), None, {"ignore_names": {"graph"}}, None),
    "sparse and unsaved": lambda: (with_graph(SPARSE.clone(), False), None, {"ignore_names": {"graph"}}, None),
    "sparse and copied": lambda: (with_graph(SPARSE.clone()), None, {"param_or_buffer_names_no_ema": {"graph"}}, None),
    "sparse integers": lambda: (with_graph(SPARSE.long()), None, {}, None),
    "added later": lambda: (encoder(), None, HEAD, add_head),
    "resized later": lambda: (encoder(head=nn.Linear(2, 2)), None, HEAD, resize_head),
    "not in the teacher": lambda: (encoder(head=nn.Linear(2, 2)), encoder(), HEAD, None),
    "not in the teacher, nor named": lambda: (nn.ModuleDict({"head": net(), "net": net()}), encoder(), {}, None),
    "only in the teacher": lambda: (encoder(), encoder(head=nn.Linear(2, 2)), HEAD, None),
    "lazy": lambda: (encoder(head=nn.LazyLinear(2)), encoder(), HEAD, None),
}


def floats(model):
    return {key: value for key, value in model["net"].state_dict().items() if value.is_floating_point()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_the_rest_is_averaged_as_the_original_does(case, dtype):
    model, teacher, options, change = CASES[case]()
    model["net"].to(dtype)
    theirs = ema_pytorch.EMA(model, copy.deepcopy(teacher), coerce_dtype=True, **OPTIONS, **options)
    theirs.ema_model["net"].float()
    if teacher is not None:
        teacher["net"].to(dtype)
    ours = EMA(model, teacher, **OPTIONS, **options)
    for step in range(6):
        if step == 3 and change:
            change(model)
        if step == 4:
            model["net"][0].weight = nn.Parameter(model["net"][0].weight + 1)
        shift(model["net"])
        ours.update()
        theirs.update()
    state, expected = ours.state_dict(), floats(theirs.ema_model)
    close({key: state[f"ema_model.net.{key}"] for key in expected}, expected)
    ours.load_state_dict(state)
    pickle.loads(pickle.dumps(ours)).update()


@pytest.mark.parametrize("case", ["sparse", "only in the teacher"])
def test_what_is_not_ignored_is_refused_with_the_stand_ins_own_arguments(case):
    model, teacher, *_ = CASES[case]()
    with pytest.raises((TypeError, ValueError), match=r"'(graph|head\.bias)'.*ignore_names") as caught:
        EMA(model, teacher, **OPTIONS).update()
    assert "'share'" not in str(caught.value)


@pytest.mark.parametrize("case", ["not in the teacher", "not in the teacher, nor named"])
def test_a_module_that_is_not_ignored_is_still_noticed(case):
    model, teacher, options, _ = CASES[case]()
    ema = EMA(model, teacher, **OPTIONS, **options)
    ema.update()
    model["neck"] = nn.Linear(2, 2)
    with pytest.raises(ValueError, match=r"'neck\.bias'"):
        ema.update()
