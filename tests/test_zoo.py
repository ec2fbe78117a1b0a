"""On other people's models: training is untouched, and the average is the same however it is read."""

import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState
from torch.utils._pytree import tree_leaves

from emapytree import EMAPytree

from helpers import same
from zoo import ZOO

pytestmark = pytest.mark.filterwarnings("ignore:(?!emapytree)")
NO_BFLOAT16 = {"qat", "orthogonal"}  # They fail in it with no average at all.
NO_COPY = {"diffusers' hook"}  # Its closures hold the live model, so a deep copy runs the live weights too.


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    AcceleratorState._reset_state(True)


def build(name, dtype, frozen):
    torch.manual_seed(0)
    model, inputs = ZOO[name]()
    parameters = list(model.to(dtype).parameters())
    if frozen and all(parameter.requires_grad for parameter in parameters):
        for parameter in parameters[::2]:
            parameter.requires_grad_(False)
    inputs = {key: x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for key, x in inputs.items()}
    return model, lambda model: next(
        x for x in tree_leaves(model(**inputs)) if torch.is_tensor(x) and x.is_floating_point()
    )


def train(model, run, seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    model.train()
    model.zero_grad()
    (run(model).float() - 1).square().mean().backward()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter -= 0.02 * parameter.grad.sign()


@pytest.mark.parametrize("trainable_only", [False, True])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(n, d) for n in ZOO for d in (torch.float32, torch.bfloat16) if d == torch.float32 or n not in NO_BFLOAT16],
    ids=str,
)
def test_training_is_untouched_and_there_is_one_average(name, dtype, trainable_only):
    (model, run), (plain, _) = (build(name, dtype, trainable_only) for _ in range(2))
    ema = EMAPytree(model, schedule=0.5, trainable_only=trainable_only)
    for step in range(3):
        train(model, run, step)
        ema.update()
        train(plain, run, step)
        if not step:
            continue
        fresh, _ = build(name, dtype, trainable_only)
        fresh.load_state_dict(ema.weights())
        with torch.no_grad():
            expected, outputs = run(fresh.eval()), []
            with ema.swapped():
                outputs.append(run(model.eval()))
            for read in (ema.export, lambda: ema.ema_model):
                if name in NO_COPY or (name == "rwkv" and trainable_only):
                    with pytest.raises(RuntimeError, match=r"swapped\(\)"):
                        run(read())
                else:
                    outputs.append(run(read()))
        # With frozen weights in the view, torch's encoder layer takes its unfused path, which rounds differently.
        loose = {"rtol": 0.02, "atol": 0.02} if (name, dtype) == ("encoder", torch.bfloat16) else {}
        torch.testing.assert_close(outputs, [expected] * len(outputs), **loose)
        same(model, plain)
    with torch.no_grad():
        assert not torch.equal(run(model), expected)
