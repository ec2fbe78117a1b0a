"""On a torch whose `weights_only` has published holes, no pickle is read without `trusted=True`."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from emapytree import EMAPytree
from emapytree.__main__ import main
from emapytree.checkpoints import average, extract
from emapytree.migrate import import_state

from helpers import same

pytestmark = pytest.mark.filterwarnings("ignore:(?!emapytree)")
STATE = {"weight": torch.arange(6.0).view(2, 3)}
WRITERS = {
    "zip": torch.save,
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "distributed": lambda state, path: dcp.save(state, checkpoint_id=path),
}


@pytest.mark.parametrize("version", ["2.5.1", "2.9.1+cpu", "2.10.0a0+git1234567"])
@pytest.mark.parametrize("form", WRITERS)
def test_an_old_torch_unpickles_only_what_is_trusted(tmp_path, monkeypatch, version, form):
    WRITERS[form]({"ema": STATE}, path := tmp_path / "saved")
    ema = EMAPytree(torch.nn.Linear(3, 2, bias=False), schedule=0.5, update_every=1)
    monkeypatch.setattr(torch, "__version__", version)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "load", lambda *_, **__: pytest.fail("The file was unpickled."))
        for tool in (extract, lambda path: average([path]), lambda path: import_state(ema, path)):
            with pytest.raises(ValueError, match=r"saved.*Upgrade torch.*trusted=True.*only for a file of your own"):
                tool(path)
    same(extract(path, trusted=True), STATE)


def test_safetensors_needs_no_trust_though_pickles_lie_beside_it(tmp_path, monkeypatch):
    for step in (1, 3):
        (folder := tmp_path / f"checkpoint-{step}").mkdir()
        save_file({"w": torch.full((2,), float(step))}, folder / "model.safetensors")
        for name in ("optimizer.pt", "optimizer_critic.pt", "training_args.bin", "rng_state_0.pth"):
            torch.save({}, folder / name)
    monkeypatch.setattr(torch, "__version__", "2.9.1")
    assert main(["average", str(tmp_path), "--last", "2", "-o", str(tmp_path / "mean")]) == 0
    same(load_file(tmp_path / "mean" / "model.safetensors"), {"w": torch.full((2,), 2.0)})


@pytest.mark.since("torch", "2.10", "is refused")
def test_the_first_mended_torch_needs_no_trust(tmp_path, monkeypatch):
    torch.save({"ema": STATE}, tmp_path / "a.pt")
    monkeypatch.setattr(torch, "__version__", "2.10.0+cu128")
    same(extract(tmp_path / "a.pt"), STATE)
