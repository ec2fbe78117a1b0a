"""What a release wrote loads and continues, and what it offered is still accepted. release.py made the fixtures."""

import inspect
import json
import pickle
import pkgutil

import pytest
import torch

from emapytree import EMAPytree
from emapytree.lightning import averaged_weights
from emapytree.schedules import Constant

import release
from helpers import FIXTURES, close, same

pytestmark = pytest.mark.filterwarnings("ignore:(?!emapytree)")
FOLDER = FIXTURES / "release-0.1"
EXPECTED = torch.load(FOLDER / "expected.pt", weights_only=True)
NAMES = json.loads((FOLDER / "names.json").read_text())


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize(
    "name",
    ["plain", "rounded", "supplied", "overlapped", "supplied-overlapped", "inside-its-model", "optimizer", "posthoc"],
)
def test_a_pickle_continues_as_it_did_in_its_release(name, kernel):
    average = unpickled(name)
    again = pickle.loads(pickle.dumps(average))
    for each in (average, again):
        close(release.advance(each), EXPECTED[name], 1e-6)
    ema = getattr(average, "ema", average)
    assert "step=8" in repr(ema)
    if name not in ("optimizer", "posthoc"):
        x = release.X.to(ema.ema_pytree[0].weight.dtype)
        with ema.swapped() as model:
            close({"y": ema(x)}, {"y": model.eval()[:4](x.to(model[0].weight.dtype))})


def test_a_pickled_view_runs():
    close({"output": unpickled("view")(release.X)}, EXPECTED["view"])


def test_the_state_of_a_pruned_and_spectrally_normalised_model_loads_whole():
    ema = EMAPytree(release.special(), schedule=Constant(0.5))
    ema.load_state_dict(EXPECTED["special"])
    same(ema, EXPECTED["special"])


def test_a_lightning_checkpoint_resumes_and_exports():
    _, callback = release.fit_lightning(6, FOLDER / "lightning.ckpt")
    close(callback.ema, EXPECTED["lightning"])
    close(averaged_weights(FOLDER / "lightning.ckpt"), release.fit_lightning(3)[1].ema.weights())


def test_a_trainer_checkpoint_resumes(tmp_path):
    close(release.fit_trainer(tmp_path, str(FOLDER / "checkpoint-3")).ema, EXPECTED["trainer"])


@pytest.mark.parametrize("framework", ["lightning", "huggingface"])
def test_a_pickled_callback_trains(framework, tmp_path):
    callback = unpickled(f"{framework}-callback")
    release.fit_lightning(6, None, callback) if framework == "lightning" else release.fit_trainer(
        tmp_path, None, callback
    )
    assert (callback.ema.step, callback.ema.update_every) == (6, 2)


def test_every_released_name_takes_its_released_arguments():
    for name, released in NAMES.items():
        value = pkgutil.resolve_name(name)
        if released is None:
            continue
        signature = inspect.signature(value)
        positional = [p for p, kind, _ in released if kind == "POSITIONAL_OR_KEYWORD"]
        keywords = [p for p, kind, _ in released if kind in ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")]
        required = [p for p, _, optional in released if p in keywords and not optional]
        signature.bind(**dict.fromkeys(keywords))
        signature.bind(**dict.fromkeys(required))
        assert list(signature.bind_partial(*positional).arguments) == positional, name
