"""diffusers' calls, made on an `EMAPytree`."""

import copy
import io

import pytest
import torch

from helpers import copied, net, same, started


def test_step_is_an_ordinary_tensor():
    ema = started(net())
    file = io.BytesIO()
    torch.save({"step": ema.step}, file)
    file.seek(0)
    for made in (torch.load(file, weights_only=True)["step"], copy.deepcopy(ema.step), ema.step + 0):
        assert type(made) is torch.Tensor and made == 1
    assert (repr(ema.step), f"{ema.step:03d}") == ("tensor(1)", "001")
    ema.step.data.fill_(7)
    ema.update()
    ema.step += 2
    ema.update()
    assert ema.step == 11


@pytest.mark.parametrize("tree", [lambda model: model, torch.nn.Module.named_parameters])
def test_copying_to_parameters_without_their_names_says_what_to_call(tree):
    model = net()
    ema, before = started(tree(model)), copied(model)
    with pytest.raises(ValueError, match=r"ema.copy_to\(\) with no argument, or with the model"):
        ema.copy_to(model.parameters())
    same(model, before)


def test_copying_to_parameters_works_for_an_average_of_parameters():
    model, other = net(), net()
    started(model.parameters()).copy_to(other.parameters())
    same(dict(other.named_parameters()), dict(model.named_parameters()))
