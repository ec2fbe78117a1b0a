"""What a release wrote loads and continues. release.py made the fixtures."""

import pickle
import re

import pytest
import torch
import torch.distributed.checkpoint as dcp

from emapytree import EMAPytree, checkpoints, huggingface, lightning
from emapytree.lightning import averaged_weights
from emapytree.schedules import Constant

import helpers
import release
from helpers import FIXTURES

pytestmark = pytest.mark.filterwarnings("ignore:(?!emapytree)")


def close(found, expected, tolerance=1e-5):
    """The text of a state's settings is not the same in each release."""
    values = (
        {key: value for key, value in helpers.tensors(each).items() if key != "settings"} for each in (found, expected)
    )
    helpers.close(*values, tolerance)


class Release:
    def __init__(self, version):
        self.folder = FIXTURES / f"release-{version}"
        self.expected = torch.load(self.folder / "expected.pt", weights_only=True)

    def unpickled(self, name):
        return pickle.loads((self.folder / f"{name}.pickle").read_bytes())


RELEASES = {version: Release(version) for version in ("0.1", "0.2", "0.3")}


@pytest.fixture(params=RELEASES)
def old(request):
    return RELEASES[request.param]


@pytest.fixture(params=["0.2", "0.3"])
def later(request):
    """The first release wrote fewer kinds of state."""
    return RELEASES[request.param]


@pytest.mark.parametrize(
    "name",
    ["plain", "rounded", "supplied", "overlapped", "supplied-overlapped", "inside-its-model", "optimizer", "posthoc"],
)
def test_a_pickle_continues_as_it_did_in_its_release(old, name, kernel):
    average = old.unpickled(name)
    if name != "supplied-overlapped":  # That supplied model came with hooks of the old release.
        assert not re.search(rb"emapytree[\w.]*\._", pickle.dumps(average))
    again = pickle.loads(pickle.dumps(average))
    for each in (average, again):
        close(release.advance(each), old.expected[name], 1e-6)
    ema = getattr(average, "ema", average)
    assert "step=8" in repr(ema)
    if name not in ("optimizer", "posthoc"):
        x = release.X.to(ema.ema_pytree[0].weight.dtype)
        with ema.swapped() as model:
            close({"y": ema(x)}, {"y": model.eval()[:4](x.to(model[0].weight.dtype))})


def test_a_pickled_view_runs(old):
    close({"output": old.unpickled("view")(release.X)}, old.expected["view"])


@pytest.mark.parametrize("name", ["export", "export-global", "export-trainer"])
def test_a_pickled_export_runs_its_own_weights(name):
    exported = RELEASES["0.3"].unpickled(name)
    for each in (exported, pickle.loads(pickle.dumps(exported))):
        close({"output": each(release.X)}, RELEASES["0.3"].expected[name])


def test_the_state_of_a_pruned_and_spectrally_normalised_model_loads_whole(old):
    ema = EMAPytree(release.special(), schedule=Constant(0.5))
    ema.load_state_dict(old.expected["special"])
    close(ema, old.expected["special"], 0)


def test_a_lightning_checkpoint_resumes_and_exports(old):
    _, callback = release.fit_lightning(6, old.folder / "lightning.ckpt")
    close(callback.ema, old.expected["lightning"])
    close(averaged_weights(old.folder / "lightning.ckpt"), release.fit_lightning(3)[1].ema.weights())


def test_a_trainer_checkpoint_resumes(old, tmp_path):
    close(release.fit_trainer(tmp_path, str(old.folder / "checkpoint-3")).ema, old.expected["trainer"])


@pytest.mark.parametrize("framework", ["lightning", "huggingface"])
def test_a_pickled_callback_trains(old, framework, tmp_path):
    callback = old.unpickled(f"{framework}-callback")
    release.fit_lightning(6, None, callback) if framework == "lightning" else release.fit_trainer(
        tmp_path, None, callback
    )
    assert (callback.ema.step, callback.ema.update_every) == (6, 2)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["ema", "emamodel"])
def test_a_pickled_stand_in_continues(later, kind, dtype):
    name = f"compat-{kind}-{dtype}"
    pair = later.unpickled(name)
    again = pickle.dumps(pair)
    assert not re.search(rb"emapytree[\w.]*\._", again)
    for each in (pair, pickle.loads(again)):
        close(release.advance_stand_in(*each), later.expected[name], 1e-6)


def test_a_pickled_view_with_shared_leaves_runs(later):
    close({"output": later.unpickled("frozen-view")(release.X)}, later.expected["frozen-view"])


@pytest.mark.parametrize("way", ["load", "dcp", "dcp in place"])
def test_a_saved_file_and_a_distributed_checkpoint_continue(later, way):
    ema = release.resumable()
    ema.pytree.load_state_dict(later.expected["model of the files"])
    if way == "load":
        ema.load(later.folder / "saved.safetensors")
    else:
        state = ema.state_dict()
        dcp.load(state, checkpoint_id=later.folder / "dcp")
        if way == "dcp":
            ema.load_state_dict(state)
    close(release.advance(ema), later.expected["files"], 1e-6)


@pytest.mark.parametrize("framework", ["lightning", "huggingface"])
def test_a_callback_that_was_pickled_after_training_keeps_its_average(later, framework):
    name = f"{framework}-callback-trained"
    callback = later.unpickled(name)
    assert not re.search(rb"emapytree[\w.]*\._", pickle.dumps(callback))
    with callback.evaluating():
        close(callback.ema.pytree, callback.ema.weights())
    close(release.advance(callback.ema), later.expected[name], 1e-6)


def test_lightning_checkpoints_that_ship_the_average_resume_and_export(later):
    callback = lightning.EMACallback(schedule=0.5, save_average=True, name="slow", submodule="net")
    trainer, _ = release.fit_lightning(6, later.folder / "save-average.ckpt", callback)
    whole, reference = release.fit_lightning(6)
    close(trainer.lightning_module, whole.lightning_module)
    close({f"net.{path}": value for path, value in callback.ema.weights().items()}, reference.ema.weights())
    halfway = release.fit_lightning(3)[1].ema.weights()
    for file in ("save-average.ckpt", "save-average-weights-only.ckpt"):
        close(averaged_weights(later.folder / file), halfway)
        close(checkpoints.extract(later.folder / file), halfway)


def test_trainer_checkpoints_that_ship_the_average_resume_and_export(later, tmp_path):
    callback = huggingface.EMACallback(schedule=0.5, save_average=True, name="slow")
    release.fit_trainer(tmp_path, str(later.folder / "save-average" / "checkpoint-3"), callback)
    close(callback.ema, later.expected["trainer"])
    only_model = later.folder / "only-model" / "checkpoint-6"
    close(checkpoints.extract(only_model), callback.ema.weights())
    with pytest.warns(UserWarning, match="training goes on from the average"):
        release.fit_trainer(tmp_path, str(only_model), callback)
