"""An interrupt at any line of the package leaves the old state or the new one, and never a mixture."""

import contextlib
import itertools
import threading

import pytest
import torch

from helpers import copied, interrupted, net, run, same, shift, started
from layers import Merging, around

pytestmark = pytest.mark.usefixtures("kernel")


def equal(first, second):
    return all(torch.equal(first[key], second[key]) for key in first)


def at_each_line(build, action, stride=1):
    """Yields what `build` made, after `action` was interrupted at a later line each time."""
    for line in itertools.count(0, stride):
        made = build()
        if not interrupted(lambda made=made: action(made), line):
            assert line > 10
            return
        yield made


def average(dtype=torch.float32, **options):
    torch.manual_seed(0)
    ema = started(net().to(dtype), **options)
    ema.view = [] if options.get("overlap") else [ema.ema_pytree]
    run(ema, 1)
    shift(ema.pytree)
    return ema


@pytest.mark.parametrize("options", [{}, {"dtype": torch.bfloat16}, {"overlap": True}], ids=str)
def test_an_update_is_applied_and_counted_or_neither(options):
    before, whole = copied(average(**options)), average(**options)
    whole.update()
    after = copied(whole)
    for ema in at_each_line(lambda: average(**options), lambda ema: ema.update(), 2):
        assert equal(copied(ema), before) or equal(copied(ema), after)
        for view in ema.view:
            same(view, ema.weights())


@pytest.mark.parametrize("read", ["ema.state_dict()", "ema.step"])
def test_an_interrupted_read_changes_nothing(read):
    before = copied(average())
    for ema in at_each_line(average, lambda ema: eval(read, {"ema": ema})):
        assert equal(copied(ema), before)


def test_an_interrupt_that_threading_turns_into_an_error_still_counts_the_update(monkeypatch):
    def start_once_badly(thread):
        monkeypatch.undo()
        thread.start()
        try:
            raise KeyboardInterrupt
        finally:
            threading.Lock().release()

    ema, whole = average(overlap=True), average(overlap=True)
    whole.update()
    monkeypatch.setattr(threading.Thread, "start", start_once_badly)
    with pytest.raises(KeyboardInterrupt):
        ema.update()
    same(ema, whole)


@pytest.mark.parametrize("action", ["ema.load_state_dict(state)", "ema.reset()"])
def test_a_load_is_whole_or_absent(action):
    before, whole, state = copied(average(torch.bfloat16)), average(torch.bfloat16), copied(started(net()))
    eval(action, {"ema": whole, "state": state})
    after = copied(whole)
    for ema in at_each_line(
        lambda: average(torch.bfloat16), lambda ema: eval(action, {"ema": ema, "state": state}), 11
    ):
        assert equal(copied(ema), before) or equal(copied(ema), after)


@pytest.mark.parametrize(("build", "stride"), [(net, 3), (lambda: around(Merging), 7)])
def test_a_swap_gives_the_weights_back(build, stride):
    model = build()
    ema = started(model, trainable_only=True)
    run(ema, 1)
    before = copied(model)

    def evaluate(ema):
        with ema.swapped():
            pass

    for _ in at_each_line(lambda: ema, evaluate, stride):
        same(model, before)
        assert {type(parameter) for parameter in model.parameters()} == {torch.nn.Parameter}
    ema.update()


def test_an_interrupt_comes_through_after_the_restore():
    ema = started(net())
    run(ema, 1)
    before = copied(ema.pytree)

    class Interrupting(torch.overrides.TorchFunctionMode):
        left = 3

        def __torch_function__(self, func, types, args=(), kwargs=None):
            if "copy_" in func.__name__ and self.left:
                self.left -= 1
                raise KeyboardInterrupt
            return func(*args, **(kwargs or {}))

    with pytest.raises(KeyboardInterrupt), contextlib.ExitStack() as stack, ema.swapped():
        stack.enter_context(Interrupting())
    same(ema.pytree, before)
