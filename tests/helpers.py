import contextlib
import gc
import itertools
import linecache
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from emapytree import EMAPytree
from emapytree.schedules import Constant

ROOT = Path(__file__).parent.parent
TESTS = ROOT / "tests"
FIXTURES = TESTS / "fixtures"
# For tests of the arithmetic, whose runs are far too short for their decays.
may_lag = pytest.mark.filterwarnings("ignore:emapytree. the average (will )?lag")
# For those whose weights never change.
may_stand_still = pytest.mark.filterwarnings("ignore:emapytree. the live tree has not changed")


def net(width=4):
    return nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 2))


def started(tree, decay=0.5, **options):
    """An average that has made its first update, the copy."""
    ema = EMAPytree(tree, schedule=Constant(decay), **options)
    ema.update()
    return ema


def tensors(tree):
    if isinstance(tree, EMAPytree):
        return dict(tree.named_buffers())  # Its state, also inside a swap.
    return tree.state_dict() if isinstance(tree, nn.Module) else tree


def copied(tree):
    return {key: value.detach().clone() for key, value in tensors(tree).items()}


@torch.no_grad()
def shift(tree, amount=None):
    """Move every tensor of a module or flat dict: by `amount`, or else at random."""
    for tensor in {t.data_ptr(): t for t in tensors(tree).values()}.values():
        if tensor.is_floating_point():
            tensor += torch.rand_like(tensor) if amount is None else amount
        else:
            tensor += 1


def run(ema, steps):
    for _ in range(steps):
        shift(ema.pytree)
        ema.update()


def same(found, expected):
    torch.testing.assert_close(dict(tensors(found)), dict(tensors(expected)), rtol=0, atol=0, equal_nan=True)


def close(found, expected, tolerance=1e-5):
    torch.testing.assert_close(
        dict(tensors(found)), dict(tensors(expected)), rtol=tolerance, atol=tolerance, check_dtype=False
    )


class Reference:
    """A constant-decay average in plain float64. The first update copies."""

    def __init__(self, decay=0.5):
        self.decay, self.values, self.count = decay, {}, 0

    def update(self, tree):
        self.count += 1
        for key, value in copied(tree).items():
            if value.is_floating_point():
                value = value.double()
                value = self.decay * self.values.get(key, value) + (1 - self.decay) * value
            self.values[key] = value


@contextlib.contextmanager
def refused(ema, error, match):
    """The block must raise, and leave the average and its counters as they were."""
    before = copied(ema)
    with pytest.raises(error, match=match):
        yield
    same(ema, before)


def run_script(name, *arguments, **options):
    """Run a file of tests/scripts in a fresh process, and return what it printed."""
    return _run_python([TESTS / "scripts" / f"{name}.py", *arguments], **options)


def python(code, *arguments, **options):
    """Like `run_script`, for a line or two of code. Anything longer goes in a file, where the linter sees it."""
    return _run_python(["-c", code, *arguments], **options)


def _run_python(arguments, timeout=240, **environment):
    # The process can import the same test modules as this one, and finds the same versions of packages.
    test_folders = [folder for folder in sys.path if TESTS in Path(folder).parents]
    folders = filter(None, [str(ROOT), str(TESTS), *test_folders, os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(folders), **environment}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout.strip()


def interrupted(action, line, every_event=False):
    """Call `action`, with a KeyboardInterrupt at the nth line of the package that it runs. True if it got there.

    With `every_event`, calls and returns count too, and so do the lines of `with` statements.
    """
    lines, package, tracer = itertools.count(), str(ROOT / "emapytree"), sys.gettrace()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(package) or frame.f_code.co_name in ("__del__", "_forget"):
            return None
        # Python handles no signal between a `with` block and the call that leaves it, but it does trace there.
        leaves_block = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")
        if (every_event or (event == "line" and not leaves_block)) and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(tracer)
    return False


@contextlib.contextmanager
def without_garbage_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
