"""`compat.EMAModel` beside the installed diffusers, and in the hands of its training scripts."""

import copy
import inspect
import itertools
import pickle

import pytest
import torch
from diffusers import UNet2DModel
from diffusers.training_utils import EMAModel as Original
from hypothesis import given, settings
from hypothesis import strategies as st

from emapytree.compat import EMAModel

from helpers import Reference, copied, interrupted, net, run_script, same, shift

ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "decay": st.sampled_from([0.0, 0.3, 0.9, 1.0]),
        "min_decay": st.sampled_from([0.2, 0.5]),
        "update_after_step": st.integers(0, 3),
        "use_ema_warmup": st.booleans(),
        "inv_gamma": st.sampled_from([0.5, 4]),
        "power": st.sampled_from([0.25, 1]),
        "foreach": st.booleans(),
    },
)


def train(ema, model, steps=1):
    for _ in range(steps):
        shift(model)
        ema.step(model.parameters())
    return ema


def validate(ema, model):
    ema.store(model.parameters())
    ema.copy_to(model.parameters())
    seen = [p.detach().clone() for p in model.parameters()]
    ema.restore(model.parameters())
    return seen


CALLS = {
    "train": lambda ema, model: train(ema, model) and None,
    "train longer": lambda ema, model: train(ema, model, 5) and None,
    "another model": lambda ema, model: ema.step(net().to(model[0].weight).parameters()),
    "validate": validate,
    "copy_to": lambda ema, model: ema.copy_to(model.parameters()),
    "freeze or thaw": lambda ema, model: model[0].requires_grad_(not model[0].weight.requires_grad) and None,
    "double": lambda ema, model: model.double() and ema.to("cpu", torch.float64),
    "edit": lambda ema, model: ema.shadow_params[0].mul_(2),
    "replace one": lambda ema, model: ema.shadow_params.__setitem__(1, ema.shadow_params[1] + 1),
    "replace all": lambda ema, model: setattr(ema, "shadow_params", [p / 2 for p in ema.shadow_params]),
    "set decay": lambda ema, model: setattr(ema, "decay", 0.6),
    "set step": lambda ema, model: setattr(ema, "optimization_step", 500),
}


@settings(max_examples=80)
@given(ARGUMENTS, st.lists(st.sampled_from([*CALLS, "train", "exchange", "pickle"]), max_size=10))
def test_any_arguments_and_calls_give_the_originals_numbers(arguments, calls):
    torch.manual_seed(0)
    base, models = net(), [model := net(), copy.deepcopy(model)]
    ours, theirs = (kind(base.parameters(), **arguments) for kind in (EMAModel, Original))
    for seed, call in enumerate([*calls, "train longer"]):
        if call == "exchange":
            mine, other = ours.state_dict(), theirs.state_dict()
            ours.load_state_dict(other), theirs.load_state_dict(mine)
        elif call == "pickle":
            ours = pickle.loads(pickle.dumps(ours))
        else:
            results = ((torch.manual_seed(seed), CALLS[call](*both))[1] for both in zip((ours, theirs), models))
            torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)
        torch.testing.assert_close(
            ours.state_dict(),
            theirs.state_dict() | {"inv_gamma": float(theirs.inv_gamma), "power": float(theirs.power)},
            rtol=1e-5,
            atol=1e-5,
        )
        torch.testing.assert_close(*map(copied, models), rtol=1e-5, atol=1e-5)
        assert ours.cur_decay_value == theirs.cur_decay_value


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_it_has_the_originals_arguments_and_members():
    ours, theirs = (inspect.signature(kind).parameters.values() for kind in (EMAModel, Original))
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs]
    model = net()
    ours, theirs = (kind(model, max_value=0.9, min_value=0.1, device="cpu") for kind in (EMAModel, Original))
    assert not {name for name in dir(theirs) if not name.startswith("_")} - set(dir(ours))
    ours.step(model), theirs.step(model)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    with pytest.warns(UserWarning, match="no argument decai"):
        EMAModel(model, decai=0.5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("how", ["built on it", "built on a frozen copy", "cast", "loaded"])
def test_half_precision_does_not_stall(dtype, how):
    model, reference, options = net().to(dtype), Reference(0.999), {"decay": 0.999, "min_decay": 0.999}
    base = {"built on a frozen copy": net().to(dtype).requires_grad_(False), "cast": net()}.get(how, model)
    ema = EMAModel(base.parameters(), **options)
    if how == "loaded":
        ema.load_state_dict(Original(model.parameters(), **options).state_dict())
    for _ in range(20):
        ema.to(dtype=dtype)
        train(ema, model), reference.update(dict(model.named_parameters()))
    torch.testing.assert_close(ema.shadow_params, [value.float() for value in reference.values.values()])


@pytest.mark.parametrize("between", [lambda ema: None, lambda ema: ema.shadow_params[0].add_(1)])
def test_a_second_store_keeps_the_raw_weights(between):
    model = net()
    ema, raw = train(EMAModel(model.parameters()), model, 4), copied(model)
    for _ in range(3):
        ema.store(model.parameters()), ema.store(p.data for p in model.parameters())
        ema.copy_to(model.parameters())
        between(ema)
    with pytest.raises(RuntimeError, match="still hold the average"):
        ema.store(net().parameters())
    ema.restore(model.parameters())
    same(model, raw)
    with pytest.raises(RuntimeError, match="nothing to restore"):
        ema.restore(model.parameters())


def test_a_store_after_more_training_takes_the_new_weights():
    model = net()
    ema = train(EMAModel(model.parameters()), model, 4)
    ema.store(model.parameters()), ema.copy_to(model.parameters())
    with pytest.warns(UserWarning, match="restore"):
        train(ema, model)
    raw = copied(model)
    validate(ema, model)
    same(model, raw)


def test_a_forgotten_restore_is_said_once():
    model, other = net(), net()
    ema = train(EMAModel(model.parameters()), model, 2)
    for harmless in (model, other):
        ema.copy_to(harmless.parameters())
        train(ema, model)
    ema.store(other.parameters()), ema.copy_to(other.parameters())
    train(ema, model).restore(other.parameters())
    with pytest.warns(UserWarning, match=r"not followed by restore\(\)") as said:
        for _ in range(2):
            ema.store(model.parameters()), ema.copy_to(model.parameters())
            train(ema, model, 2)
    assert len(said) == 1


def test_a_store_notices_a_step_that_sums_to_zero():
    bias = torch.nn.Parameter(torch.tensor([1.0, 2.0]))
    ema = EMAModel([bias])
    ema.store([bias]), ema.copy_to([bias])
    bias.data += torch.tensor([-0.5, 0.5])
    ema.store([bias]), ema.restore([bias])
    assert bias.tolist() == [0.5, 2.5]


@pytest.mark.parametrize("method", ["step", "copy_to", "restore", "load_state_dict"])
@pytest.mark.parametrize(
    ("other", "match"), [(net()[:2], "4 tensors, but .* 6"), (net(5), r"\[0\] has shape \(5, 3\)")]
)
def test_another_count_or_shape_is_refused_and_changes_nothing(method, other, match):
    model = net()
    ema = train(EMAModel(model.parameters()), model, 3)
    ema.store(model.parameters())
    before, weights = copy.deepcopy(ema.state_dict()), copied(other)
    argument = Original(other.parameters()).state_dict() if method == "load_state_dict" else other.parameters()
    with pytest.raises(ValueError, match=match):
        getattr(ema, method)(argument)
    torch.testing.assert_close(ema.state_dict(), before, rtol=0, atol=0)
    same(other, weights)


def test_a_state_without_an_average_is_not_loaded_in_silence():
    ema = EMAModel(net().parameters())
    with pytest.raises(ValueError, match="not the state of an EMAModel"):
        ema.load_state_dict(net().state_dict())
    with pytest.raises(ValueError, match="decay must be between"):
        ema.load_state_dict(ema.state_dict() | {"decay": 2.0, "optimization_step": 5})
    assert ema.optimization_step == 0
    with pytest.warns(UserWarning, match="no 'shadow_params'"):
        ema.load_state_dict({"optimization_step": 5})


def unet():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    return UNet2DModel(sample_size=4, layers_per_block=1, norm_num_groups=2, **blocks)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("writer", "reader"), [(EMAModel, Original), (Original, EMAModel), (EMAModel, EMAModel)])
@pytest.mark.since("diffusers", "0.32", "loses the settings and the step in from_pretrained")
def test_folders_cross(writer, reader, tmp_path):
    model = unet()
    options = {"decay": 0.9, "use_ema_warmup": True, "power": 0.75, "update_after_step": 1}
    ema = train(writer(model.parameters(), model_cls=UNet2DModel, model_config=model.config, **options), model, 5)
    ema.save_pretrained(tmp_path / "first")
    other = reader.from_pretrained(tmp_path / "first", UNet2DModel)
    torch.testing.assert_close(other.state_dict(), ema.state_dict(), rtol=0, atol=0)
    train(other, model).save_pretrained(tmp_path / "second")
    assert writer.from_pretrained(tmp_path / "second", UNet2DModel).optimization_step == 6
    torch.testing.assert_close(list(UNet2DModel.from_pretrained(tmp_path / "first").parameters()), ema.shadow_params)


def test_saving_leaves_the_random_numbers_alone(tmp_path):
    model = unet()
    with pytest.raises(ValueError, match="needs model_cls"):
        EMAModel(model.parameters()).save_pretrained(tmp_path)
    before = torch.get_rng_state()
    EMAModel(model.parameters(), model_cls=UNet2DModel, model_config=model.config).save_pretrained(tmp_path)
    EMAModel.from_pretrained(tmp_path, UNet2DModel)
    assert torch.get_rng_state().equal(before)


def test_accelerate_prepares_saves_and_loads_it(tmp_path):
    assert run_script("emamodel_under_accelerate", tmp_path).endswith("6")


@pytest.mark.parametrize(("is_new", "stride"), [(False, 2), (True, 97)])
def test_an_interrupted_step_is_applied_and_counted_or_neither(is_new, stride):
    for line in itertools.count(0, stride):
        weight = torch.nn.Parameter(torch.zeros(1))
        ema = EMAModel([weight], decay=0.5, min_decay=0.5)
        ema.step([weight]), ema.step([weight]), weight.data.fill_(4)
        if is_new:
            ema.load_state_dict(ema.state_dict())
        if not interrupted(lambda ema=ema, weight=weight: ema.step([weight]), line):
            break
        assert (ema.optimization_step, ema.shadow_params[0].item()) in [(2, 0), (3, 2)]
        while ema.optimization_step < 4:
            ema.step([weight])
        assert ema.shadow_params[0] == 3
    assert line > 10 * stride


def test_a_validation_that_is_interrupted_and_run_again_keeps_the_raw_weights():
    model = torch.nn.Linear(2, 2)
    ema, raw = train(EMAModel(model.parameters()), model, 4), copied(model)
    for line in itertools.count(0, 3):
        was_interrupted = interrupted(lambda: validate(ema, model), line)
        validate(ema, model)
        same(model, raw)
        if not was_interrupted:
            break


@pytest.mark.parametrize("casts", [[torch.float16], [torch.bfloat16, torch.float32], [torch.float64]], ids=str)
def test_a_second_store_keeps_the_raw_weights_of_a_model_that_a_pipeline_has_cast(casts):
    model = net()
    ema, raw = train(EMAModel(model.parameters()), model, 4), copied(model)
    ema.store(model.parameters()), ema.copy_to(model.parameters())
    for dtype in casts:
        model.to(dtype)
    ema.store(model.parameters()), ema.restore(model.float().parameters())
    torch.testing.assert_close(
        list(model.parameters()), [raw[name] for name, _ in model.named_parameters()], rtol=0, atol=0
    )


def test_a_folder_has_the_arguments_that_the_model_got_by_position(tmp_path):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    model = UNet2DModel(4, 1, 1, layers_per_block=1, norm_num_groups=2, **blocks)
    options = {"model_cls": UNet2DModel, "model_config": model.config}
    EMAModel(model.parameters(), **options).save_pretrained(tmp_path)
    saved = UNet2DModel.from_pretrained(tmp_path)
    same(saved, model)
    assert saved.config.sample_size == 4
    with pytest.raises(ValueError, match=r"adapter or a part, call copy_to"):
        EMAModel(model.conv_in.parameters(), **options).save_pretrained(tmp_path)
