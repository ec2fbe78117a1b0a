"""Two published trainers, with `compat.EMA` in place of the class that they import."""

import copy
import importlib
import sys
from unittest import mock

import ema_pytorch
import pytest
import torch
from accelerate.state import AcceleratorState
from transformers import T5Config, T5EncoderModel, T5Tokenizer  # noqa: F401  They must not meet the stubs.

from emapytree import EMAPytree, compat

from helpers import close, copied, same

KINDS = {"ours": compat.EMA, "theirs": ema_pytorch.EMA}
CROSSINGS = [("ours", "ours"), ("theirs", "ours"), ("ours", "theirs")]
UNUSED = ["torchvision", "torchvision.transforms", "kornia", "kornia.augmentation", "datasets", "datasets.utils"]
UNUSED += ["datasets.utils.file_utils", "pytorch_fid", "pytorch_fid.fid_score", "pytorch_fid.inception"]

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*pin_memory")


def imported(name):
    """Without the packages for data and scores, and without fetching the configuration of a text encoder."""
    with pytest.MonkeyPatch.context() as patch:
        for unused in UNUSED:
            patch.setitem(sys.modules, unused, mock.MagicMock())
        patch.setattr(T5Config, "from_pretrained", lambda name: T5Config(d_model=8))
        return importlib.import_module(name)


class Denoising:
    """denoising-diffusion-pytorch's `Trainer1D`, which samples and saves by itself. Its warm-up is 100 steps."""

    steps = 106

    def __init__(self, kind, folder, seed=0):
        module = imported("denoising_diffusion_pytorch.denoising_diffusion_pytorch_1d")
        torch.manual_seed(seed)
        unet = module.Unet1D(8, dim_mults=(1,), channels=1, attn_dim_head=4, attn_heads=1)
        self.model = module.GaussianDiffusion1D(unet, seq_length=4, timesteps=4)
        data = module.Dataset1D(torch.linspace(0, 1, 4).expand(1000, 1, 4))
        options = {"train_batch_size": 2, "train_lr": 1e-2, "ema_update_every": 2, "num_samples": 1}
        with mock.patch.multiple(module, EMA=KINDS[kind], cpu_count=lambda: 0):
            self.trainer = module.Trainer1D(
                self.model, data, save_and_sample_every=self.steps, results_folder=folder, **options
            )
        next(self.trainer.dl)  # Shuffling draws its seed now, so that a resumed run has the same random numbers.
        self.ema, self.folder = self.trainer.ema, folder

    def train(self, steps):
        self.trainer.train_num_steps = self.trainer.step + steps
        self.trainer.train()

    def sample(self):
        return self.ema.ema_model.sample(batch_size=1)

    def save(self):
        assert (self.folder / "sample-1.png").exists()

    def load(self):
        self.trainer.load(1)


class Imagen:
    """imagen-pytorch's trainer, on the second U-Net of a cascade. It keeps a list of averages, and moves them."""

    steps = 7

    def __init__(self, kind, folder, seed=0):
        package, module = imported("imagen_pytorch"), imported("imagen_pytorch.trainer")
        torch.manual_seed(seed)
        sizes = {"dim": 8, "dim_mults": (1,), "attn_dim_head": 4, "attn_heads": 2, "text_embed_dim": 8}
        unets = [package.Unet(layer_attns=False, layer_cross_attns=False, **sizes) for _ in range(2)]
        self.model = package.Imagen(unets, image_sizes=(4, 8), timesteps=2, text_embed_dim=8, condition_on_text=False)
        with mock.patch.object(module, "EMA", KINDS[kind]):
            self.trainer = module.ImagenTrainer(self.model, lr=1e-2, ema_update_after_step=1, ema_update_every=2)
        self.ema, self.path = self.trainer.ema_unets[1], str(folder / "imagen.pt")

    def train(self, steps):
        for _ in range(steps):
            self.trainer(torch.rand(2, 3, 8, 8), unet_number=2)
            self.trainer.update(unet_number=2)

    def sample(self):
        return self.trainer.sample(batch_size=1, use_tqdm=False)

    def save(self):
        self.trainer.save(self.path)

    def load(self):
        self.trainer.load(self.path)


def outcome(run, steps):
    """The raw weights, the average's state and a sample, after some more steps."""
    torch.manual_seed(1)
    run.train(steps)
    return copied(run.model), copied(run.ema), run.sample()


@pytest.fixture(scope="module", autouse=True)
def own_accelerator():
    AcceleratorState._reset_state(True)
    yield
    AcceleratorState._reset_state(True)


@pytest.fixture(scope="module", params=[Denoising, Imagen], ids=lambda script: script.__name__)
def runs(request, tmp_path_factory):
    """The script, and for each class: its checkpoint's folder, its outcome there, and its outcome 4 steps later."""
    results = {}
    for kind in KINDS:
        folder = tmp_path_factory.mktemp(kind)
        run = request.param(kind, folder)
        assert type(run.ema) is KINDS[kind]
        saved = outcome(run, run.steps)
        run.save()
        results[kind] = folder, saved, outcome(run, 4)
    return request.param, results


def test_it_trains_and_samples_as_with_the_original(runs):
    _, results = runs
    for (raw, state, sample), (their_raw, their_state, their_sample) in zip(*(r[1:] for r in results.values())):
        same(raw, their_raw)
        assert list(state) == list(their_state)
        close(state, their_state)
        torch.testing.assert_close(sample, their_sample, rtol=1e-3, atol=1e-3)
        averages = {key: value for key, value in state.items() if key.startswith("ema_model.")}
        assert max((v - state[k.replace("ema_", "online_", 1)]).abs().max() for k, v in averages.items()) > 1e-3


@pytest.mark.parametrize(("writer", "reader"), CROSSINGS)
def test_it_resumes_from_either_classes_checkpoint(runs, writer, reader, capsys):
    script, results = runs
    folder, saved, later = results[writer]
    run = script(reader, folder, seed=5)
    run.load()
    assert "partial load" not in capsys.readouterr().out
    same(run.ema, saved[1])
    raw, state, sample = outcome(run, 4)
    same(raw, later[0])
    close(state, later[1], 0 if writer == reader else 1e-5)
    torch.testing.assert_close(sample, later[2], rtol=0, atol=0 if writer == reader else 1e-3)


@pytest.mark.parametrize("damage", ["one weight", "another layout"])
def test_imagens_partial_load_never_leaves_a_random_average(damage, tmp_path, capsys):
    run = Imagen("theirs", tmp_path)
    run.train(run.steps), run.save()
    checkpoint, lacking = torch.load(run.path), "final_conv.weight"
    if damage == "one weight":
        del checkpoint["ema"][f"1.ema_model.{lacking}"]
    else:
        other = EMAPytree(copy.deepcopy(run.model.unets[1]))
        other.update()
        checkpoint["ema"] = torch.nn.ModuleList([torch.nn.Identity(), other]).state_dict()
    torch.save(checkpoint, run.path)
    resumed = Imagen("ours", tmp_path, seed=5)
    with pytest.warns(UserWarning, match="no average that fits|starts again"):
        resumed.load()
    assert "partial load" in capsys.readouterr().out and not resumed.ema.initted
    raw = copied(run.ema.model)
    same(resumed.ema.ema_model, copied(run.ema.ema_model) | {lacking: raw[lacking]} if damage == "one weight" else raw)
