"""On other people's models: training is untouched, and the average is the same however it is read."""

import copy

import pytest
import torch
from accelerate.state import AcceleratorState

from emapytree import EMAPytree, compare

from helpers import copied, same
from zoo import ZOO, build, train

pytestmark = pytest.mark.filterwarnings("ignore:(?!emapytree)")
NO_BFLOAT16 = {"qat", "orthogonal"}  # They fail in it with no average at all.


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    AcceleratorState._reset_state(True)


@pytest.mark.parametrize("trainable_only", [False, True])
@pytest.mark.parametrize("name", ZOO)
def test_training_is_untouched_and_there_is_one_average(name, trainable_only):
    dtype = torch.bfloat16 if trainable_only and name not in NO_BFLOAT16 else torch.float32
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
                if name == "rwkv" and trainable_only:
                    with pytest.raises(RuntimeError, match=r"swapped\(\)"):
                        run(read())
                else:
                    outputs.append(run(read()))
        torch.testing.assert_close(outputs, [expected] * len(outputs))
        same(model, plain)
    with torch.no_grad():
        assert not torch.equal(run(model), expected)


@pytest.mark.parametrize("is_rescaled", [False, True])
def test_compare_scores_rwkvs_raw_weights_and_leaves_them_as_they_were(is_rescaled):
    model, run = build("rwkv")
    ema = EMAPytree(model, schedule=0.5)
    for step in range(3):
        train(model, run, step)
        ema.update()

    @torch.no_grad()
    def score(module):
        return run(module.eval()).square().sum().item()

    expected = [score(copy.deepcopy(model)), score(ema.export())]
    if is_rescaled:
        score(model)
    before = copied(model)
    result = compare(score, ema)
    assert [result.raw, *result.scores] == expected and expected[0] != expected[1]
    same(model, before)
    assert score(model) == expected[0]
