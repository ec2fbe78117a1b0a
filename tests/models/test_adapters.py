"""PEFT adapters that are merged or disabled for a while, as before generation and for a reference model."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from helpers import copied, refused, same, started
from layers import Merging, X, around, output_with, step


@pytest.fixture(params=[False, True], ids=["whole", "trainable_only"])
def trained(request):
    torch.manual_seed(0)
    base = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh(), torch.nn.Linear(3, 2))
    model = get_peft_model(base, LoraConfig(r=2, target_modules=["0", "2"], init_lora_weights=False))
    ema = started(model, trainable_only=request.param)
    for _ in range(3):
        step(model)
        ema.update()
    return model, ema, copy.deepcopy(model)


def test_while_the_live_adapter_is_merged_each_read_is_right_or_refused(trained):
    model, ema, fresh = trained
    expected = output_with(fresh, ema.weights())
    model.merge_adapter()
    merged = copied(model)
    is_shared = "share" in repr(ema)
    if not is_shared:
        torch.testing.assert_close(output_with(fresh, ema.weights()), expected)
    for read in (
        lambda: ema(X),
        ema.swapped().__enter__,
        ema.copy_to,
        ema.export,
        ema.weights if is_shared else ema.update,
    ):
        with refused(ema, RuntimeError, r"'base_model\.model\.0'.*merged.*unmerge_adapter"):
            read()
    same(model, merged)
    model.unmerge_adapter()
    torch.testing.assert_close(ema(X), expected)


def test_a_view_that_was_built_with_the_adapter_disabled_gets_it_back(trained):
    model, ema, fresh = trained
    with model.disable_adapter():
        held = ema.ema_model
        torch.testing.assert_close(held(X), model(X))
    ema.update()
    torch.testing.assert_close(held(X), output_with(fresh, ema.weights()))


@pytest.mark.parametrize("change", ["model.set_adapter('second')", "model.base_model.model[0].set_scale('default', 3)"])
def test_the_view_follows_the_active_adapter_and_its_scale(trained, change):
    model, _, _ = trained
    model.add_adapter("second", LoraConfig(r=2, target_modules=["0", "2"], init_lora_weights=False))
    ema = started(model, trainable_only=True)
    before = ema(X)
    exec(change)
    with ema.swapped():
        expected = model(X)
    assert not torch.allclose(before, expected)
    torch.testing.assert_close([ema(X), ema.export()(X)], [expected] * 2)


def test_a_live_model_that_was_merged_for_good_does_not_pass_for_the_average(trained):
    model, ema, _ = trained
    ema.on_change, before = "adapt", copied(ema)
    model.merge_and_unload()
    with pytest.raises(ValueError, match=r"lora_A.*have left the model.*weights\(\)"):
        ema.export()
    same(ema, before)


@pytest.mark.parametrize("method", ["update", "reset"])
def test_averaging_merged_weights_is_refused(method):
    model = around(Merging)
    ema = started(model)
    model.eval()
    with refused(ema, RuntimeError, "'0' are merged"):
        getattr(ema, method)()
