"""What a release wrote loads and continues, and what it offered is still accepted. release.py made the fixtures."""

import inspect
import json
import pickle
import pkgutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

from emapytree import EMAPytree, checkpoints, huggingface, lightning
from emapytree.lightning import averaged_weights
from emapytree.schedules import Constant

import release
from helpers import FIXTURES, close, same

pytestmark = pytest.mark.filterwarnings("ignore:(?!emapytree)")


class Release:
    def __init__(self, version):
        self.folder = FIXTURES / f"release-{version}"
        self.expected = torch.load(self.folder / "expected.pt", weights_only=True)

    def unpickled(self, name):
        return pickle.loads((self.folder / f"{name}.pickle").read_bytes())


RELEASES = {version: Release(version) for version in ("0.1", "0.2")}
SECOND = RELEASES["0.2"]  # The first release wrote fewer kinds of state.


@pytest.fixture(params=RELEASES)
def old(request):
    return RELEASES[request.param]


@pytest.mark.parametrize(
    "name",
    ["plain", "rounded", "supplied", "overlapped", "supplied-overlapped", "inside-its-model", "optimizer", "posthoc"],
)
def test_a_pickle_continues_as_it_did_in_its_release(old, name, kernel):
    average = old.unpickled(name)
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


def test_the_state_of_a_pruned_and_spectrally_normalised_model_loads_whole(old):
    ema = EMAPytree(release.special(), schedule=Constant(0.5))
    ema.load_state_dict(old.expected["special"])
    same(ema, old.expected["special"])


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


def test_every_released_name_takes_its_released_arguments(old):
    for name, released in json.loads((old.folder / "names.json").read_text()).items():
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


def test_every_released_flag_is_still_offered():
    now = release.flags()
    for command, released in json.loads((SECOND.folder / "flags.json").read_text()).items():
        assert "--overwrite" in released and set(released) <= set(now[command])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["ema", "emamodel"])
def test_a_pickled_stand_in_continues(kind, dtype):
    name = f"compat-{kind}-{dtype}"
    close(release.advance_stand_in(*SECOND.unpickled(name)), SECOND.expected[name], 1e-6)


def test_a_pickled_view_with_shared_leaves_runs():
    close({"output": SECOND.unpickled("frozen-view")(release.X)}, SECOND.expected["frozen-view"])


@pytest.mark.parametrize("way", ["load", "dcp", "dcp in place"])
def test_a_saved_file_and_a_distributed_checkpoint_continue(way):
    ema = release.resumable()
    ema.pytree.load_state_dict(SECOND.expected["model of the files"])
    if way == "load":
        ema.load(SECOND.folder / "saved.safetensors")
    else:
        state = ema.state_dict()
        dcp.load(state, checkpoint_id=SECOND.folder / "dcp")
        if way == "dcp":
            ema.load_state_dict(state)
    close(release.advance(ema), SECOND.expected["files"], 1e-6)


@pytest.mark.parametrize("framework", ["lightning", "huggingface"])
def test_a_callback_that_was_pickled_after_training_keeps_its_average(framework):
    name = f"{framework}-callback-trained"
    callback = SECOND.unpickled(name)
    with callback.evaluating():
        close(callback.ema.pytree, callback.ema.weights())
    close(release.advance(callback.ema), SECOND.expected[name], 1e-6)


def test_lightning_checkpoints_that_ship_the_average_resume_and_export():
    callback = lightning.EMACallback(schedule=0.5, save_average=True, name="slow", submodule="net")
    trainer, _ = release.fit_lightning(6, SECOND.folder / "save-average.ckpt", callback)
    whole, reference = release.fit_lightning(6)
    close(trainer.lightning_module, whole.lightning_module)
    close({f"net.{path}": value for path, value in callback.ema.weights().items()}, reference.ema.weights())
    halfway = release.fit_lightning(3)[1].ema.weights()
    for file in ("save-average.ckpt", "save-average-weights-only.ckpt"):
        close(averaged_weights(SECOND.folder / file), halfway)
        close(checkpoints.extract(SECOND.folder / file), halfway)


def test_trainer_checkpoints_that_ship_the_average_resume_and_export(tmp_path):
    callback = huggingface.EMACallback(schedule=0.5, save_average=True, name="slow")
    release.fit_trainer(tmp_path, str(SECOND.folder / "save-average" / "checkpoint-3"), callback)
    close(callback.ema, SECOND.expected["trainer"])
    close(checkpoints.extract(SECOND.folder / "only-model" / "checkpoint-6"), callback.ema.weights())
