"""The view's non-persistent buffers are copies that follow the live ones."""

import pytest
import torch
from torch import nn

from helpers import run, started
from layers import X

CHANGES = ["b.mul_(2)", "b.data = b * 2", "model.b = b * 2", "model.b = torch.rand(len(b) + 1)"]


def with_buffer(size=3, width=3):
    model = nn.Linear(width, width)
    model.register_buffer("b", torch.rand(size), persistent=False)
    return model


@pytest.mark.parametrize("change", CHANGES)
def test_a_read_and_an_update_each_bring_the_live_values(change, kernel):
    model = with_buffer()
    ema = started(model)
    view = ema.ema_model
    for follow in (ema.update, lambda: ema(X)) * 2:
        exec(change, {"model": model, "b": model.b, "torch": torch})
        follow()
        assert torch.equal(view.b, model.b) and view.b.data_ptr() != model.b.data_ptr()


@pytest.mark.parametrize("change", ["b.mul_(2)", "model.b = b * 2", "b.data.mul_(2)"])
def test_a_large_buffer_follows_at_an_update(change):
    model = with_buffer(128 * 128)
    ema = started(model)
    view = ema.ema_model
    exec(change, {"model": model, "b": model.b})
    ema.update()
    assert torch.equal(view.b, model.b)


def test_a_buffer_that_was_made_in_inference_mode_follows():
    model = with_buffer()
    with torch.inference_mode():
        model.b = torch.rand(5000)
        ema = started(model)
        view = ema.ema_model
        model.b += 1
    ema.update()
    assert torch.equal(view.b, model.b) and not view.b.is_inference()


@pytest.mark.parametrize("write", ["b.add_(1)", "b.data.add_(1)"])
def test_what_the_view_writes_lasts_from_call_to_call_until_the_live_buffer_changes(write):
    model = with_buffer()
    model.register_forward_pre_hook(lambda module, inputs: exec(write, {"b": module.b}))
    ema = started(model)
    for _ in range(3):
        ema(X)
    torch.testing.assert_close(ema.ema_model.b, model.b + 3)
    model.b += 1
    ema.update()
    assert torch.equal(ema.ema_model.b, model.b)


class Filling(nn.Linear):
    """Fills a table as far as it has been asked for, and keeps that length in a number."""

    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("table", torch.zeros(8), persistent=False)
        self.filled = 0

    def forward(self, length):
        if length > self.filled:
            self.table[:length] = torch.arange(1, length + 1)
            self.filled = length
        return self.table[:length].tolist()


def test_a_cache_that_is_filled_in_place_goes_with_its_count():
    ema = started(Filling())
    for between in (ema.update, lambda: ema.pytree(2), lambda: ema.pytree(3), ema.update):
        assert ema(5) == [1, 2, 3, 4, 5]
        between()
    assert ema(5) == [1, 2, 3, 4, 5]


class CachingInPlace(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("cache", torch.zeros(3, 3), persistent=False)

    def train(self, mode=True):
        if not mode:
            self.cache.copy_(self.weight.detach().tanh())
        return super().train(mode)

    def forward(self, x):
        return x @ self.cache


def test_a_live_layers_cache_of_the_raw_weights_never_runs_in_the_view():
    ema = started(CachingInPlace())
    for _ in range(3):
        ema.pytree.train()
        run(ema, 1)
        expected = X @ ema.weights()["weight"].tanh()
        torch.testing.assert_close(ema(X), expected)
        ema.pytree.eval()
        torch.testing.assert_close(ema(X), expected)


def test_a_buffer_that_the_user_casts_goes_on_following():
    model = with_buffer()
    ema = started(model)
    view = ema.ema_model.half()
    model.b += 1
    ema.update()
    assert torch.equal(view.b, model.b.half())
    view.float()
    assert torch.equal(ema.ema_model.b, model.b)


def test_a_second_call_does_not_spoil_the_first_ones_backward_pass():
    model = with_buffer()
    model.register_forward_hook(lambda module, inputs, output: output * module.b)
    ema = started(model)
    x = X.clone().requires_grad_()
    (ema(x) + ema(x)).sum().backward()
    torch.testing.assert_close(x.grad[0], 2 * model.b @ model.weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_tying_and_untying_live_buffers_keeps_what_was_done_to_the_view(dtype, kernel):
    """transformers' dynamic rotary scaling does this whenever a short batch follows a long one."""
    model = with_buffer()
    model.register_buffer("original", torch.rand(3), persistent=False)
    ema = started(model)
    view = ema.ema_model.to(dtype)
    view.register_forward_hook(lambda module, inputs, output: 2 * output)
    for buffer in (model.original, torch.rand(3), model.original):
        model.b = buffer
        ema.update()
        assert torch.equal(view.b, buffer.to(dtype)) and torch.equal(view.original, model.original.to(dtype))
        assert view.b.dtype == dtype
        torch.testing.assert_close(ema(X.to(dtype)).float(), 2 * model(X))
