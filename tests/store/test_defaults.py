"""State that is not a weight."""

import copy

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from emapytree import EMAPytree

from helpers import close, copied, net, run, same, shift, started
from layers import X, step

pytestmark = pytest.mark.filterwarnings("ignore:(?!emapytree)")


def pruned():
    return prune.l1_unstructured(nn.Linear(3, 4), "weight", 0.5)


def qat():
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model.train())


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: nn.utils.spectral_norm(nn.Linear(3, 4)), {"weight_u", "weight_v"}),
        (lambda: parametrizations.spectral_norm(nn.Linear(3, 4)), {f"parametrizations.weight.0._{x}" for x in "uv"}),
        (pruned, {"weight_mask"}),
        (lambda: nn.utils.weight_norm(nn.Linear(3, 4)), set()),
        (lambda: nn.ParameterDict({"bias_u": torch.ones(1), "bias_v": torch.ones(1), "a_mask": torch.ones(1)}), set()),
    ],
)
@pytest.mark.parametrize("as_state_dict", [False, True])
def test_only_vectors_and_masks_are_copied(build, expected, as_state_dict):
    model = nn.Sequential(build())
    ema = started(model.state_dict() if as_state_dict else model)
    run(ema, 1)
    assert {key[2:] for key, value in ema.weights().items() if torch.equal(value, model.state_dict()[key])} == expected
    assert not expected or f"copy: {len(expected)}" in repr(ema)


def test_the_users_rules_win():
    ema = started(pruned(), rules={"*_mask": "average"})
    assert "leaves={average: 3}" in repr(ema)


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_averaged_spectral_norm_layers_stay_normalised(norm):
    model = nn.Sequential(*(norm(nn.Linear(8, 8)) for _ in range(4)))
    ema, optimizer = started(model, 0.98), torch.optim.Adam(model.parameters(), 0.01)
    ema.attach(optimizer)
    for _ in range(300):
        x = torch.randn(16, 8)
        optimizer.zero_grad()
        (model(x) - x.flip(1)).square().mean().backward()
        optimizer.step()
    ema(x)
    assert [torch.linalg.matrix_norm(layer.weight, 2).item() for layer in ema.ema_model] == pytest.approx(
        [1] * 4, abs=0.15
    )


@pytest.mark.parametrize("supplied", [False, True])
def test_observers_are_copied_and_take_their_shape_late(supplied, kernel):
    model = qat()
    ema = EMAPytree(model, qat() if supplied else None, schedule=0.5)
    view = ema.ema_model
    for _ in range(3):
        step(model)
        ema.update()
    weights, live = ema.weights(), copied(model)
    assert [key for key in live if not torch.equal(weights[key], live[key])] == [
        "1.weight",
        "1.bias",
        "3.weight",
        "3.bias",
    ]
    same(view, weights)
    resumed = EMAPytree(qat(), qat() if supplied else None, schedule=0.5)
    resumed.load_state_dict(ema.state_dict())
    same(resumed, ema)
    other, exported = qat(), ema.export()
    ema.copy_to(other)
    with ema.swapped():
        torch.testing.assert_close([model(X), exported(X), other(X)], [view(X)] * 3)
    same(model, live)


def test_observers_that_take_their_shape_inside_a_swap_are_restored():
    model = qat()
    ema, before = started(model), copied(model)
    with ema.swapped():
        model(X)
    same(model, before)


class Packed(nn.Parameter):
    """Stands for bitsandbytes' Params4bit."""


def test_packed_bits_in_a_float_dtype_are_never_averaged_or_cast():
    model = nn.Linear(2, 2)
    model.weight = Packed(torch.ones(2, 1, dtype=torch.bfloat16), requires_grad=False)
    model.weight.quant_state = {"absmax": torch.ones(1)}
    ema = started(model)
    run(ema, 1)
    for weight in (ema.weights(torch.float32)["weight"], ema.ema_model.weight, ema.export(torch.float32).weight):
        torch.testing.assert_close(weight.data, model.weight.data, rtol=0, atol=0)
    assert isinstance(ema.ema_model.weight, Packed) and ema.ema_model.weight.quant_state["absmax"] == 1
    with pytest.raises(ValueError, match="'weight' has packed bits"):
        EMAPytree(model, rules={"*": "average"})


class Wrapper(torch.Tensor):
    """Stands for torchao's float8 training weight, which only carries a plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, requires_grad=inner.requires_grad)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        result = func(*tree_map_only(cls, lambda t: t.inner, args), **(kwargs or {}))
        keeps = func in (torch.ops.aten.detach.default, torch.ops.aten.clone.default)
        return return_and_correct_aliasing(func, args, kwargs or {}, cls(result)) if keeps else result


def test_a_trained_wrapper_gets_advice_that_works():
    model = nn.Linear(3, 2)
    model.weight = nn.Parameter(Wrapper(model.weight.detach()))
    with pytest.raises(TypeError, match=r"'weight' is a Wrapper.*is trained.*inner") as caught:
        EMAPytree(model)
    assert "To leave it out" not in str(caught.value)
    ema, before = started({"weight": model.weight.inner, "bias": model.bias}), model(X)
    model.weight.inner.add_(2)
    ema.update()
    with ema.swapped():
        torch.testing.assert_close(model(X), before + X.sum(1, keepdim=True))


def test_a_teacher_may_lack_what_is_shared():
    student = nn.ModuleDict({"encoder": net(), "predictor": nn.Linear(2, 2)})
    teacher = nn.ModuleDict({"encoder": copy.deepcopy(student.encoder)})
    with pytest.raises(ValueError, match=r"ema_pytree.*lacks 'predictor\.bias'.*'share'"):
        EMAPytree(student, teacher)
    ema, before = started(student, ema_pytree=teacher, rules={"predictor.*": "share"}), copied(teacher)
    shift(student, 2)
    ema.update()
    close(teacher, {key: value + 1 for key, value in before.items()})
    ema.load_state_dict(ema.state_dict())
    same(ema.export(), ema.weights())
    with ema.swapped():
        same(student.encoder, teacher.encoder)
