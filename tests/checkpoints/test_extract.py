"""`checkpoints.extract` and `import_state` on every layout. tests/integrations has the heavy libraries' own files."""

import argparse
import copy
import warnings
from unittest import mock

import ema_pytorch
import lightning.pytorch as pl
import pytest
import test_huggingface as hf
import test_lightning as lit
import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from diffusers import UNet2DModel
from diffusers.training_utils import EMAModel
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, load_model, save_file
from test_huggingface import fresh_accelerate  # noqa: F401
from torch import nn
from torch_ema import ExponentialMovingAverage
from transformers import MixtralConfig, MixtralForCausalLM

from emapytree import EMAOptimizer, EMAPytree, PostHocEMA, compat
from emapytree.__main__ import main
from emapytree.checkpoints import average, extract
from emapytree.lightning import EMACallback, averaged_weights
from emapytree.migrate import import_state

from helpers import FIXTURES, close, copied, net, run, same, shift, started
from peers import timm_ema

pytestmark = pytest.mark.filterwarnings("ignore:(?!emapytree)")


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def parameters(state):
    return {key: value for key, value in state.items() if key.endswith(("weight", "bias"))}


def composer(model, held, active):
    buffers = {key: value for key, value in held.items() if key not in parameters(held)}
    held = {"named_parameters_dict": parameters(held), "named_buffers_dict": buffers}
    algorithm = {"ema_model": held, "ema_weights_active": active, "ema_started": True}
    return {"state": {"model": model, "algorithms": [("BlurPool", {}), ("EMA", algorithm)]}, "rng": []}


def fairseq(raw, average, **extra):
    history = [{"num_updates": 3}, {"num_updates": 70}]
    return {"model": raw, "extra_state": {"ema": average, **extra}, "optimizer_history": history}


def halved(state):
    return {key: value.half() if value.is_floating_point() else value for key, value in state.items()}


ADAM = {"state": {0: {"step": torch.tensor(5.0), "exp_avg": torch.ones(4, 3)}}, "param_groups": [{"params": [0]}]}
# From the raw weights and the average to a checkpoint, and the step that it gives.
LAYOUTS = {
    "DiT": (lambda r, a: {"model": r, "ema": a, "opt": ADAM, "args": argparse.Namespace(lr=1e-4)}, None),
    "k-diffusion": (lambda r, a: {"model": r, "model_ema": a, "ema_sched": {"last_epoch": 9}, "step": 70}, 70),
    "mmengine": (
        lambda r, a: {"state_dict": a, "ema_state_dict": {"steps": torch.tensor(70), **prefixed("module.", r)}},
        70,
    ),
    "Composer, active": (lambda r, a: composer(a, r, True), None),
    "Composer, not active": (lambda r, a: composer(r, a, False), None),
    "Composer, DDP": (lambda r, a: composer(r, prefixed("module.", a), False), None),
    "fairseq": (fairseq, 70),
    "fairseq, float32": (lambda r, a: fairseq(halved(r), halved(a), ema_fp32_params=a), 70),
    "timm": (lambda r, a: {"state_dict": r, "state_dict_ema": prefixed("module.", a), "epoch": 3}, None),
    "compiled": (lambda r, a: {"net": r, "EMAModel": prefixed("_orig_mod.module.", a), "iter": torch.tensor(70)}, 70),
    "with a backup": (lambda r, a: {"model": r, "ema": {"shadow": a, "backup": r}, "global_step": 70}, 70),
    "with decoys": (lambda r, a: {"non_ema": r, "schema": r, "ema_loss": [torch.tensor(1.0)], "emas": [a]}, None),
    "holding the model": (lambda r, a: {"ema": prefixed("model.", r) | prefixed("shadow.", a)}, None),
    "nested": (lambda r, a: {"my_ema": {"n_averaged": torch.tensor(70), **prefixed("module.", a)}, "step": 5}, 70),
    "a submodule": (lambda r, a: {"state_dict": prefixed("net.", r) | prefixed("ema_net.", a), "global_step": 70}, 70),
}


@pytest.fixture
def pair():
    model = net()
    shift(model)
    raw = copied(model)
    shift(model)
    return raw, copied(model)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_its_average_and_its_step(layout, pair, tmp_path):
    build, step = LAYOUTS[layout]
    torch.save(build(*pair), tmp_path / "theirs.pt")
    for source in (build(*pair), tmp_path / "theirs.pt", str(tmp_path / "theirs.pt")):
        same(extract(source), pair[1])
        same(extract(source, net()), pair[1])
        ema = EMAPytree(net(), schedule=0.9)
        import_state(ema, source)
        same(ema.weights(), pair[1])
        assert ema.step == (step or 1)


def test_the_result_is_a_copy_in_the_models_dtypes(pair):
    found = extract({"ema": pair[1]})
    assert {x.data_ptr() for x in found.values()}.isdisjoint(x.data_ptr() for x in pair[1].values())
    same(extract({"ema": pair[1]}, net().half()), halved(pair[1]))


@pytest.mark.parametrize("updates", [70, -1])
def test_litema_gets_its_dots_back_and_the_frozen_rest(pair, updates, tmp_path):
    raw, average = pair
    shadow = {key.replace(".", ""): value for key, value in parameters(average).items()}
    shadow |= {"decay": torch.tensor(0.9999), "num_updates": torch.tensor(updates)}
    rest = {"first_stage_model.weight": torch.rand(2, 2), "betas": torch.rand(5)}
    state = rest | prefixed("model.", raw) | prefixed("model_ema.", shadow)
    save_file(state, tmp_path / "sd.safetensors")
    expected = raw | parameters(average)
    for source in ({"state_dict": state, "global_step": 280}, tmp_path / "sd.safetensors"):
        same(extract(source), rest | prefixed("model.", expected))
        same(extract(source, net()), expected)
    ema = EMAPytree(net(), schedule=0.9)
    import_state(ema, tmp_path / "sd.safetensors")
    same(ema.weights(), expected)
    assert ema.step == max(updates, 1)
    with pytest.raises(ValueError, match=r"lost their dots\. Pass model="):
        extract(shadow)
    (trained := net()).load_state_dict(raw)
    same(extract(shadow, trained), expected)
    with pytest.raises(ValueError, match="taken out"):
        extract(
            {
                key: value
                for key, value in state.items()
                if not key.startswith(("model_ema.0", "model_ema.1", "model_ema.3"))
            }
        )


def test_mmcv_is_named_and_the_caller_chooses(pair):
    plain, other = pair
    state = {"state_dict": plain | {f"ema_{k.replace('.', '_')}": v for k, v in parameters(other).items()}}
    with pytest.raises(ValueError, match=r"mmcv 1\.x.*key="):
        extract(state)
    same(extract(state, key="parameters"), plain)
    same(extract(state, key="ema_buffers"), plain | parameters(other))


def test_a_pickled_module_needs_trust(tmp_path):
    model = net().half()
    torch.save({"model": None, "ema": model, "updates": 70}, tmp_path / "last.pt")
    with pytest.raises(ValueError, match=r"last\.pt holds torch\.nn.*trusted=True"):
        extract(tmp_path / "last.pt")
    same(extract(tmp_path / "last.pt", trusted=True), model)
    ema = EMAPytree(net(), schedule=0.9)
    import_state(ema, tmp_path / "last.pt", trusted=True)
    assert ema.step == 70


@pytest.mark.parametrize(
    ("build", "match"),
    [
        (lambda r, a: r, "no average, only one set"),
        (lambda r, a: {"model": r, "ema": None, "opt": ADAM}, "no average.*'model'"),
        (lambda r, a: {"model": r, "ema": {}}, "no average.*'model'"),
        (lambda r, a: {"model": r, "ema_fast": a, "ema_slow": a}, "'ema_fast'.*'ema_slow'.*key="),
        (lambda r, a: {"state_dict": r | {"block.ema.weight": torch.ones(3), "ema.gate": torch.ones(3)}}, "no average"),
        (lambda r, a: {"ema": {"steps": torch.tensor(7), **prefixed("module.", r)}}, "holds the raw weights"),
        (lambda r, a: composer(a, r, True)["state"]["algorithms"][1][1], "may be the raw weights"),
        (lambda r, a: {"ema": {"n_averaged": torch.tensor(0), **prefixed("module.", r)}}, "only a copy"),
        (lambda r, a: EMAPytree(net()).state_dict(), "only a copy"),
        (lambda r, a: started(net(), update_after_step=5).state_dict(), "only a copy"),
        (lambda r, a: {"epoch": 3}, "no weights"),
        (lambda r, a: {"conv.weight": r["0.weight"], "ema.weight": a["0.weight"]}, "no average"),
        (lambda r, a: prefixed("attention.", r) | prefixed("swa.", a), "no average"),
        (lambda r, a: prefixed("block.ema.", r) | prefixed("ema.", a), "no average"),
        (lambda r, a: {"model": r, "grad_ema": a, "loss_ema": {"train": torch.tensor(1.0)}}, "no average"),
        (lambda r, a: {"model": r, "vq_ema": {"cluster_size": torch.rand(4)}}, "'model', 'vq_ema'.*key="),
        (lambda r, a: {"generator": r, "ema_codes": [torch.rand(5)]}, "'generator', 'ema_codes'.*key="),
        (lambda r, a: EMAModel(net().parameters()).state_dict(), "only a copy"),
        (
            lambda r, a: EMAModel(net().parameters(), update_after_step=9).state_dict() | {"optimization_step": 10},
            "only a copy",
        ),
        (lambda r, a: ExponentialMovingAverage(net().parameters(), 0.9).state_dict(), "only a copy"),
    ],
)
def test_raw_weights_are_never_taken_for_the_average(build, match, pair):
    for model in (None, net()):
        with pytest.raises(ValueError, match=match):
            extract(build(*pair), model)


def test_an_average_that_may_be_the_raw_weights_warns(pair):
    with pytest.warns(UserWarning, match="equals the model beside it"):
        extract({"model": pair[0], "ema": copied(pair[0])})
    model = net()
    theirs = ema_pytorch.EMA(model)
    for _ in range(110):
        shift(model)
        theirs.update()
    with pytest.warns(UserWarning, match="step 110.*only copies"):
        extract(theirs.state_dict())
    theirs.update()
    same(extract(theirs.state_dict()), theirs.ema_model)


def test_weights_that_are_not_tensors_are_not_dropped_in_silence():
    with pytest.raises(ValueError, match="'encoder' lie among"):
        extract({"ema": {"scale": torch.ones(2), "encoder": {"w": torch.ones(2)}}})


def test_extract_does_not_replace_the_average_in_its_source_folder(tmp_path, pair):
    save_file(pair[0], tmp_path / "model.safetensors")
    save_file(pair[1], out := tmp_path / "ema.safetensors")
    assert main(["extract", str(tmp_path), "-o", str(out), "--overwrite"]) == 1


def test_a_key_in_a_folder_names_a_file_or_an_entry_of_the_model_file(tmp_path, pair):
    torch.save({"model": pair[0], "ema": pair[1]}, tmp_path / "model.pt")
    same(extract(tmp_path), pair[1])
    same(extract(tmp_path, key="model"), pair[0])
    save_file(teacher := copied(net()), tmp_path / "teacher.safetensors")
    same(extract(tmp_path, key="teacher"), teacher)


def test_a_key_chooses_and_a_wrong_one_lists_the_choices(pair):
    state = {"model": pair[0], "teacher": pair[1], "ema_fast": pair[0], "ema_slow": pair[1]}
    same(extract(state, key="ema_slow"), pair[1])
    same(extract(state, key="teacher"), pair[1])
    with pytest.raises(ValueError, match="Choose from 'ema_fast', 'ema_slow'"):
        extract(state, key="slowest")


@pytest.mark.parametrize(
    ("model", "match"), [(lambda: net(5), r"'0\.weight' has shape"), (lambda: net()[:2], "3.bias")]
)
def test_another_model_is_refused(model, match, pair):
    with pytest.raises(ValueError, match=match):
        extract({"ema": pair[1]}, model())


@pytest.mark.filterwarnings("ignore:.*ema-pytorch only copies")
def test_the_installed_libraries_under_a_key_of_a_home_made_checkpoint(tmp_path):
    model = net()
    theirs = ema_pytorch.EMA(model, update_after_step=0, update_every=1)
    timm, averaged = timm_ema()(model, 0.9), torch.optim.swa_utils.AveragedModel(model)
    diffusers, torch_ema = EMAModel(model.parameters()), ExponentialMovingAverage(model.parameters(), 0.9)
    for _ in range(5):
        shift(model)
        theirs.update(), timm.update(model), averaged.update_parameters(model)
        diffusers.step(model.parameters()), torch_ema.update()
    names = list(dict(model.named_parameters()))
    for peer, expected in [
        (theirs, theirs.ema_model),
        (timm, timm.module),
        (averaged, averaged.module),
        (diffusers, model.state_dict() | dict(zip(names, diffusers.shadow_params))),
        (torch_ema, model.state_dict() | dict(zip(names, torch_ema.shadow_params))),
    ]:
        torch.save({"model": model.state_dict(), "ema": peer.state_dict()}, tmp_path / "theirs.pt")
        same(extract(tmp_path / "theirs.pt"), expected)
        same(extract(tmp_path / "theirs.pt", net()), expected)
    with pytest.raises(ValueError, match=r"no names.* Pass model= to checkpoints\.extract, in Python"):
        extract(diffusers.state_dict())
    with pytest.raises(ValueError, match=r"lacks statistics such as '1\.running_var'.*Load the trained weights"):
        extract(diffusers.state_dict(), net())
    same(extract(diffusers.state_dict(), model), model.state_dict() | dict(zip(names, diffusers.shadow_params)))


def test_a_folder_of_diffusers_alone_and_within_a_checkpoint(tmp_path):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [4]}
    model = UNet2DModel(8, norm_num_groups=2, attention_head_dim=2, layers_per_block=1, **blocks)
    theirs = EMAModel(model.parameters(), model_cls=UNet2DModel, model_config=model.config)
    for _ in range(5):
        shift(model)
        theirs.step(model.parameters())
    theirs.save_pretrained(tmp_path / "run" / "unet_ema")
    model.save_pretrained(tmp_path / "run" / "unet")
    expected = dict(zip(dict(model.named_parameters()), theirs.shadow_params))
    for folder in (tmp_path / "run", tmp_path / "run" / "unet_ema"):
        same(extract(folder), expected)
        ema = EMAPytree(model, schedule=0.9)
        import_state(ema, folder)
        same(ema.weights(), expected)
        assert ema.step == 5
    with pytest.raises(ValueError, match="no average"):
        extract(tmp_path / "run" / "unet")
    assert main(["extract", str(tmp_path / "run"), "-o", str(tmp_path / "out")]) == 0
    same(UNet2DModel.from_pretrained(tmp_path / "out"), expected)


def tied():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 2))
    model[1].weight = model[0].weight
    model[2].requires_grad_(False)
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", ["torch", "distributed", "inside its model"])
def test_our_own_state_is_completed_from_the_model_beside_it(form, dtype, tmp_path):
    model = tied().to(dtype)
    ema = started(model, trainable_only=True)
    run(ema, 3)
    state = {"model": model.state_dict(), "average": ema.state_dict()}
    if form == "distributed":
        dcp.save(state, checkpoint_id=tmp_path / "saved")
    else:
        state = state if form == "torch" else model.state_dict() | prefixed("ema.", ema.state_dict())
        torch.save(state, tmp_path / "saved")
    same(extract(tmp_path / "saved"), ema.weights())
    same(extract(tmp_path / "saved", tied().to(dtype)), ema.weights())
    other = EMAPytree(copy.deepcopy(model), schedule=0.5, trainable_only=True)
    import_state(other, tmp_path / "saved")
    same(other, ema)


def test_our_own_file_has_every_name_of_a_tied_weight(tmp_path):
    ema = started(tied())
    run(ema, 3)
    ema.save(tmp_path / "ema.safetensors")
    same(extract(tmp_path / "ema.safetensors"), ema.weights())
    same(extract(ema.state_dict(), tied()), ema.weights())


def test_a_post_hoc_folder_and_state_point_to_synthesis(tmp_path):
    tracker = PostHocEMA(net(), tmp_path, snapshot_every=2)
    run(tracker, 4)
    for source in (tmp_path, tracker.state_dict(), tracker.snapshot()):
        with pytest.raises(ValueError, match=r"posthoc\.synthesize"):
            extract(source)


def test_the_checkpoints_of_the_release():

    folder = FIXTURES / "release-0.1"
    same(extract(folder / "lightning.ckpt"), averaged_weights(folder / "lightning.ckpt"))
    same(extract(folder / "checkpoint-3"), extract(folder / "checkpoint-3" / "ema.safetensors"))


def fit(path, *callbacks, weights_only=False):
    module = lit.module(pl)
    trainer = pl.Trainer(callbacks=list(callbacks), max_epochs=1, enable_checkpointing=False, **lit.QUIET)
    trainer.fit(module, lit.data())
    trainer.save_checkpoint(path, weights_only)
    return module


def test_our_lightning_checkpoint_with_the_averages_of_submodules(tmp_path):
    callback = EMACallback(submodule="net", schedule=0.5)
    module = fit(tmp_path / "last.ckpt", callback)
    same(extract(tmp_path / "last.ckpt"), module.state_dict() | prefixed("net.", callback.ema.weights()))
    ema = EMAPytree(module.net, schedule=0.5)
    import_state(ema, tmp_path / "last.ckpt")
    same(ema, callback.ema)
    callbacks = [EMACallback(submodule=name, schedule=0.5) for name in ("net", "head")]
    fit(tmp_path / "last.ckpt", *callbacks)
    expected = prefixed("net.", callbacks[0].ema.weights()) | prefixed("head.", callbacks[1].ema.weights())
    same(extract(tmp_path / "last.ckpt"), expected)


@pytest.mark.parametrize("save_average", [False, True])
def test_our_lightning_checkpoint_with_named_averages(tmp_path, save_average):
    plain = EMACallback(schedule=0.5, save_average=save_average)
    slow = EMACallback(name="slow", schedule=0.9, rules={"head.*": "share"})
    module, path = fit(tmp_path / "last.ckpt", plain, slow), tmp_path / "last.ckpt"
    with pytest.raises(ValueError, match=r"several averages: 'emapytree'.*'emapytree:slow'"):
        extract(path)
    for key, callback in (("emapytree", plain), ("slow", slow)):
        with callback.paused():  # What an average shares with the model is raw in the checkpoint.
            same(extract(path, key=key), callback.ema.weights())
            same(extract(path, module, key=key), callback.ema.weights())
    ema = EMAPytree(module, schedule=0.5)
    import_state(ema, path, key="emapytree")
    same(ema, plain.ema)


@pytest.mark.parametrize("weights_only", [False, True])
def test_our_lightning_checkpoint_whose_model_is_the_average(tmp_path, weights_only):
    callback = EMACallback(name="shipped", schedule=0.5, save_average=True)
    fit(tmp_path / "last.ckpt", callback, weights_only=weights_only)
    same(extract(tmp_path / "last.ckpt"), callback.ema.weights())
    ema = EMAPytree(lit.module(pl), schedule=0.5)
    import_state(ema, tmp_path / "last.ckpt")
    assert ema.step == 10


def test_our_trainer_checkpoint_with_named_averages_and_its_shipped_model(tmp_path):
    callbacks = {"raw": hf.callback(name="raw"), "0.9": hf.EMACallback(name="0.9", schedule=0.9, save_average=True)}
    trainer = hf.trainer(tmp_path, None, callbacks.values())
    trainer.train()
    with pytest.raises(ValueError, match=r"several averages: 'ema-0\.9'.*'ema-raw'"):
        extract(tmp_path / "checkpoint-6")
    for name, callback in callbacks.items():
        same(extract(tmp_path / "checkpoint-6", key=name), callback.ema.weights())
        same(extract(tmp_path / "checkpoint-6" / f"ema-{name}.safetensors"), callback.ema.weights())
    trainer.save_model(str(tmp_path / "shipped"))
    with pytest.raises(ValueError, match="while it held the average"):
        extract(tmp_path / "shipped")
    same(extract(tmp_path / "shipped", hf.gpt(), key="model"), callbacks["0.9"].ema.weights())


@pytest.mark.parametrize("adapter", [False, True])
def test_the_raw_weights_in_our_trainer_checkpoints_are_given_when_asked_for(tmp_path, adapter):
    def train(name, *callbacks):
        hf.trainer(tmp_path / name, hf.lora() if adapter else hf.gpt(), callbacks).train()
        return [tmp_path / name / f"checkpoint-{step}" for step in (4, 6)]

    ours, bare = train("ours", hf.callback()), train("bare")
    file = "adapter_model.safetensors" if adapter else "model.safetensors"
    assert main(["extract", str(ours[1]), "--raw", "-o", str(tmp_path / "raw")]) == 0
    same(load_file(tmp_path / "raw" / file), load_file(bare[1] / file))
    same(average(ours, raw=True), average(bare))
    same(average(ours), average([folder / file for folder in ours]))
    kept = average(ours, out=tmp_path / "kept", keep_layout=True)
    assert not (kept / "raw_weights.safetensors").exists() and not (kept / "model_is_averaged").exists()


def test_the_raw_weights_in_our_lightning_checkpoints_are_given_when_asked_for(tmp_path):
    ours, only = tmp_path / "ours.ckpt", tmp_path / "only.ckpt"
    raw = fit(tmp_path / "bare.ckpt")
    fit(ours, EMACallback(schedule=0.5))
    fit(only, EMACallback(schedule=0.5), weights_only=True)
    for read in (extract, averaged_weights, lambda path, raw: average([path], raw=raw)):
        same(read(ours, raw=True), raw)
        same(read(ours, raw=False), read(only, raw=False))
        with pytest.raises(ValueError, match="Use a full checkpoint"):
            read(only, raw=True)


def test_averaged_weights_unpickles_no_code_unless_it_is_told_to(tmp_path):
    module = fit(tmp_path / "a.ckpt", EMACallback(schedule=0.5))
    torch.save(torch.load(tmp_path / "a.ckpt") | {"hook": print}, tmp_path / "a.ckpt")
    with pytest.raises(ValueError, match="pass weights_only=False"):
        averaged_weights(tmp_path / "a.ckpt")
    same(averaged_weights(tmp_path / "a.ckpt", weights_only=False), module)


@pytest.mark.filterwarnings("ignore:.*ema-pytorch only copies")
def test_the_states_of_the_stand_ins():
    model = net()
    first, second = compat.EMA(model, update_after_step=0, update_every=1), compat.EMAModel(model.parameters())
    for _ in range(5):
        shift(model)
        first.update(), second.step(model.parameters())
    same(extract({"ema": first.state_dict()}), first.ema_model)
    torch.testing.assert_close(
        list(parameters(extract(second.state_dict(), model)).values()), list(second.shadow_params)
    )


@pytest.mark.since("lightning", "2.6", "has no WeightAveraging")
def test_lightnings_own_weight_averaging(tmp_path):
    theirs = pl.callbacks.EMAWeightAveraging(decay=0.5)
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "last")
    pl.Trainer(max_epochs=1, callbacks=[theirs, saver], **lit.QUIET).fit(lit.module(pl), lit.data())
    same(extract(tmp_path / "last.ckpt"), theirs._average_model.module)


@pytest.mark.parametrize("frozen", [False, True])
def test_our_trainer_checkpoint_is_complete_and_makes_a_model_folder(tmp_path, frozen):
    model, callback = hf.gpt(), hf.callback(trainable_only=True)
    model.transformer.h.requires_grad_(not frozen)
    hf.trainer(tmp_path, model, [callback]).train()
    expected = callback.ema.weights()
    same(extract(tmp_path / "checkpoint-6"), expected)
    same(extract(tmp_path / "checkpoint-6", model), expected)
    assert main(["extract", str(tmp_path / "checkpoint-6"), "-o", str(tmp_path / "out")]) == 0
    same(type(model).from_pretrained(tmp_path / "out"), expected)
    ema = EMAPytree(model, schedule=0.5, trainable_only=True)
    import_state(ema, tmp_path / "checkpoint-6")
    same(ema, callback.ema)


@pytest.mark.parametrize("trainable_only", [False, True])
def test_our_trainer_checkpoint_of_an_adapter_makes_an_adapter_folder(tmp_path, trainable_only):
    model = get_peft_model(
        hf.gpt(), LoraConfig(r=2, target_modules=["c_attn"], modules_to_save=["ln_f"], use_dora=True)
    )
    callback = hf.callback(trainable_only=trainable_only)
    hf.trainer(tmp_path, model, [callback]).train()
    expected, found = callback.ema.weights(), extract(tmp_path / "checkpoint-6")
    assert found.keys() >= {name for name, value in model.named_parameters() if value.requires_grad}
    same(found, {key: expected[key] for key in found})
    assert main(["extract", str(tmp_path / "checkpoint-6"), "-o", str(tmp_path / "out")]) == 0
    close(PeftModel.from_pretrained(hf.gpt(), tmp_path / "out"), expected, 0)


@pytest.mark.parametrize(("layers", "tie"), [(1, False), (2, True)])
def test_our_trainer_checkpoint_of_a_model_whose_keys_are_renamed_when_it_is_saved(tmp_path, layers, tie):
    sizes = {"vocab_size": 50, "hidden_size": 8, "intermediate_size": 12, "num_local_experts": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": layers}
    model = MixtralForCausalLM(MixtralConfig(**sizes, **heads, tie_word_embeddings=tie))
    callback = hf.callback()
    hf.trainer(tmp_path, model, [callback]).train()
    expected, found = callback.ema.weights(), extract(tmp_path / "checkpoint-6")
    same(found, expected)
    assert main(["extract", str(tmp_path / "checkpoint-6"), "-o", str(tmp_path / "out")]) == 0
    same(MixtralForCausalLM.from_pretrained(tmp_path / "out"), expected)


def test_no_raw_tensor_stands_in_for_an_average_that_has_another_name():
    raw = {"norm": torch.rand(3), "experts.0": torch.rand(3, 3), "experts.1": torch.rand(3, 3)}
    average = {"norm": torch.rand(3), "experts": torch.rand(2, 3, 3)}
    same(extract({"model": raw, "ema": average}, key="ema"), average)
    with pytest.raises(ValueError, match=r"cannot be matched with .*'frozen'.*Pass model="):
        extract({"model": raw | {"frozen": torch.rand(2)}, "ema": average}, key="ema")


def test_an_average_beside_other_small_things_needs_no_key(pair):
    same(extract({"ema": pair[1], "normalizer": {"mean": torch.rand(3)}}), pair[1])


def test_the_average_of_a_submodule_names_it(pair):
    whole = nn.ModuleDict({"unet": net(), "encoder": net(5)})
    state = {"model": whole.state_dict(), "ema": pair[1]}
    for load in (lambda: extract(state, whole), lambda: import_state(EMAPytree(whole), state)):
        with pytest.raises(ValueError, match="submodule 'unet', not"):
            load()
    same(extract(state, whole["unet"]), pair[1])


def test_many_equal_constants_are_not_ties_and_are_not_compared_in_pairs():
    raw = {f"{index}.weight": torch.ones(4) for index in range(1200)}
    average = {key: torch.rand(4) for key in list(raw)[::2]}
    with mock.patch("torch.equal", wraps=torch.equal) as equal:
        same(extract({"model": raw, "ema": average}), raw | average)
    assert equal.call_count < len(raw)


def test_a_tie_that_saving_has_copied_gets_the_average():
    weight, average = torch.rand(3, 3), torch.rand(3, 3)
    found = extract({"model": {"in": weight, "out": weight.clone()}, "ema": {"in": average}})
    same(found, {"in": average, "out": average})


@pytest.mark.parametrize(
    ("schedule", "decay", "lags"),
    [(0.999, None, True), (0.5, None, False), ("auto", None, False), (0.5, 0.999, True), (0.999, 0.5, False)],
)
def test_our_own_average_draws_the_warning_of_lag_that_it_gave_in_training(schedule, decay, lags):
    ema = EMAPytree(nn.Linear(2, 2), schedule=schedule)
    for _ in range(50):
        shift(ema.pytree)
        ema.update(decay=decay)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        extract({"ema": ema.state_dict()})
        ema.weights()
    messages = [str(warning.message) for warning in caught]
    assert len(messages) == 2 * lags
    assert all("the average lags" in message and message == messages[0] for message in messages)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_folder_of_the_accelerate_recipe(tmp_path, dtype):
    accelerator, model = Accelerator(cpu=True), tied().to(dtype)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    ema = started(model, update_every=1, trainable_only=True)
    accelerator.register_for_checkpointing(torch.optim.lr_scheduler.StepLR(optimizer, 3), ema)
    run(ema, 3)
    accelerator.save_state(tmp_path / "state")
    same(extract(tmp_path / "state", model), ema.weights())
    assert main(["extract", str(tmp_path / "state"), "-o", str(tmp_path / "out")]) == 0
    load_model(loaded := tied().to(dtype), tmp_path / "out" / "model.safetensors")
    same(loaded, ema.weights())
    other = EMAPytree(model, schedule=0.5, update_every=1, trainable_only=True)
    import_state(other, tmp_path / "state")
    same(other, ema)


@pytest.mark.parametrize("given", ["parameters", "named_parameters"])
def test_an_average_within_an_optimizer(given):
    model = net()
    optimizer = EMAOptimizer(torch.optim.Adam(getattr(model, given)()), schedule=0.5, update_every=1)
    for _ in range(3):
        model(torch.randn(5, 3)).square().sum().backward()
        optimizer.step()
    state = {"model": copied(model), "optimizer": optimizer.state_dict()}
    with optimizer.swapped():
        same(extract(state), model)


def test_an_unmarked_file_of_accelerate_is_offered_before_the_raw_model(tmp_path, pair):
    save_file(pair[0], tmp_path / "model.safetensors")
    torch.save(pair[1], tmp_path / "custom_checkpoint_0.pkl")
    with pytest.raises(ValueError, match="If one of 'custom_checkpoint_0', 'model'"):
        extract(tmp_path)
    same(extract(tmp_path, key="custom_checkpoint_0"), pair[1])


def test_a_refusal_says_where_it_did_not_look(tmp_path, pair):
    (step := tmp_path / "checkpoint-6").mkdir()
    save_file(pair[0], step / "model.safetensors")
    save_file(pair[1], step / "ema.safetensors")
    same(extract(tmp_path), pair[1])
    save_file(pair[0], tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="'checkpoint-6' were not searched"):
        extract(tmp_path)
    same(extract(tmp_path, key="checkpoint-6"), pair[1])


@pytest.mark.parametrize(
    "build",
    [
        lambda r, a: {"generator": r, "critic": copied(net(9)), "ema": a, "opt": ADAM},
        lambda r, a: {"nets": {"generator": prefixed("module.", r)}, "ema": a},
        lambda r, a: {"state_dict": prefixed("generator.", r) | prefixed("critic.", copied(net(9))), "ema": a},
        lambda r, a: {**r, "ema": a},
        lambda r, a: {"generator": r, "ema": list(a.values())},
    ],
)
def test_buffers_come_from_the_one_network_that_has_the_averages_tensors(build, pair):
    for model in (None, net()):
        same(extract(build(pair[0], parameters(pair[1])), model), pair[0] | parameters(pair[1]))


def test_buffers_that_two_networks_could_give_come_from_the_model(pair):
    state = {"generator": pair[0], "critic": copied(net()), "ema": parameters(pair[1])}
    with pytest.raises(ValueError, match=r"lacks buffers.*'generator', 'critic'.*Pass model="):
        extract(state)
    (model := net()).load_state_dict(pair[0])
    same(extract(state, model), pair[0] | parameters(pair[1]))


def test_a_chosen_teacher_gets_no_layer_of_its_student(pair):
    same(extract({"student": pair[0] | {"predictor": torch.rand(2, 2)}, "teacher": pair[1]}, key="teacher"), pair[1])


@pytest.mark.parametrize("order", [(1, 0, 2), (1, 2, 0)])
@pytest.mark.parametrize("width", [2, 64])
def test_a_list_in_another_order_than_the_weights_beside_it_is_refused(order, width):
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(3)))
    given = [parameter for index in order for parameter in model[index].parameters()]
    theirs = ExponentialMovingAverage(given, 0.5)
    expected = copied(model)
    shift(model, 0.002)
    theirs.update(given)
    state, ema = {"model": model.state_dict(), "ema": theirs.state_dict()}, EMAPytree(model, schedule=0.5)
    for load in (lambda: extract(state), lambda: extract(state, model), lambda: import_state(ema, state)):
        with pytest.raises(ValueError, match="parameters= to import_state"):
            load()
    import_state(ema, state, parameters=given)
    close(ema.weights(), expected, 0.002)


@pytest.mark.parametrize("size", [1, 4, 300])
def test_a_list_that_lags_far_behind_is_not_taken_for_one_in_another_order(size):
    raw = {f"{index}.weight": 1 + torch.randn(size) * index / 24 for index in range(24)}
    average = {key: 1 + 0.1 * (value - 1) + 0.01 * torch.randn(size) for key, value in raw.items()}
    same(extract({"model": raw, "ema": {"shadow_params": list(average.values())}}), average)


@pytest.mark.parametrize(
    ("stem", "counters"),
    [
        ("ema_params.", {}),
        ("ema.ema_weight_", {}),
        ("ema.ema_weight_", {"ema.decay": torch.tensor(0.9), "ema.num_updates": torch.tensor(7)}),
    ],
)
def test_numbered_buffers_within_a_state_dict_are_a_list(pair, stem, counters):
    buffers = {f"{stem}{index}": value for index, value in enumerate(parameters(pair[1]).values())}
    state = {"state_dict": prefixed("net.", pair[0]) | buffers | counters}
    for key in (None, "state_dict"):
        same(extract(state, key=key), prefixed("net.", pair[0] | parameters(pair[1])))


def test_tensors_in_an_unknown_layout_are_named_and_the_raw_weights_are_not_offered(pair):
    with pytest.raises(ValueError, match=r"'state_dict\.ema\.flat' are named like one\. Load it with the code"):
        extract({"state_dict": pair[0] | {"ema.flat": torch.rand(34)}})


def test_an_average_that_has_diverged_is_refused(pair):
    pair[1]["3.bias"][0] = torch.nan
    with pytest.raises(ValueError, match=r"'3\.bias' has NaN"):
        extract({"model": pair[0], "ema": pair[1]})


@pytest.mark.parametrize(("name", "average"), [("teacher", "teacher_ema"), ("G", "G_ema"), ("net2", "ema_net2")])
def test_buffers_come_from_the_model_that_the_average_is_named_after(name, average):
    other, raw, averaged = (copied(nn.BatchNorm1d(3)) for _ in range(3))
    other["running_mean"] += 7
    raw["running_mean"] += 1
    averaged["weight"] += 2
    checkpoint = {"model": other, "net1": other, name: raw, average: parameters(averaged)}
    for model in (None, nn.BatchNorm1d(3)):
        same(extract(checkpoint, model), raw | parameters(averaged))
