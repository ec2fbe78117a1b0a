"""`average` gives a whole, working model, or writes nothing."""

import json
import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from test_average import exact, states, written
from test_huggingface import gpt
from torch import nn

from emapytree.__main__ import main
from emapytree.checkpoints import average, extract

from helpers import close, copied, net, run, same, shift, started

pytestmark = pytest.mark.filterwarnings("ignore:(?!emapytree)")


def refused(folder, sources, match, weights=None, **options):
    before = sorted(folder.rglob("*"))
    for out in (None, folder / "new" / "mean", folder / "new" / "mean.pt"):
        with pytest.raises(ValueError, match=match):
            average(sources, weights, out=out, **options)
    assert sorted(folder.rglob("*")) == before


def adam(model):
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(5, 3)).square().sum().backward()
    optimizer.step()
    return optimizer.state_dict()


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("place", range(3))
def test_a_source_that_has_diverged_is_named(tmp_path, place, value):
    sources = [{"a": torch.rand(2), "w": torch.tensor([value if i == place else 1.0, i]).bfloat16()} for i in range(3)]
    refused(tmp_path, written(tmp_path, sources), f"'w' has NaN or infinity in .*step-{place}")


def test_nan_in_every_source_and_a_mean_that_overflows(tmp_path):
    refused(tmp_path, [{"w": torch.tensor([math.nan, x])} for x in (1, 2)], "'w' has NaN")
    refused(tmp_path, [{"w": torch.tensor([x]).half()} for x in (100, 60000)], "'w' overflows", [-1, 2])


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64])
def test_quantized_weights_are_refused_unless_they_are_frozen(tmp_path, dtype):
    sources = [{"codes": torch.randint(100, (8, 8), dtype=dtype), "scale": torch.rand(8)} for _ in range(2)]
    refused(tmp_path, sources, r"'codes' holds integers that differ.*Dequantize")
    sources[0]["codes"] = sources[1]["codes"]
    close(average(sources), exact(sources))


def test_counts_are_those_of_the_last_source():
    sources = [{"tokens_per_expert": torch.tensor([i, 1]), "count": torch.tensor(i)} for i in (1, 4)]
    same(average(sources), sources[1])


@pytest.mark.parametrize("layer", ["c_attn", "wte"])
def test_adapters_of_two_seeds_are_refused_and_those_of_one_run_are_not(tmp_path, layer):
    def train(seed):
        model = gpt()
        torch.manual_seed(seed)
        model = get_peft_model(model, LoraConfig(r=4, target_modules=[layer]))
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        for step in range(6):
            tokens = torch.randint(32, (4, 6))
            optimizer.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            if step in (0, 5):
                model.save_pretrained(tmp_path / f"seed{seed}-{step}", save_embedding_layers=False)

    train(1), train(2)
    refused(tmp_path, [tmp_path / "seed1-5", tmp_path / "seed2-5"], r"seed1-5 and .*seed2-5 have unrelated A factors")
    assert len(average([tmp_path / "seed1-0", tmp_path / "seed1-5"])) == 2


@pytest.mark.parametrize("name", ["q.lora_down.weight", "q.lora.down.weight", "q.lora_a.weight", "q.hada_w1_b"])
def test_unrelated_adapters_of_other_libraries(tmp_path, name):
    refused(tmp_path, [{name: torch.randn(4, 64)} for _ in range(2)], "Merge each adapter")


@pytest.mark.parametrize(
    "name", ["head", "opt_model", "optimizer_net", "scheduler", "config_encoder", "metric_fc", "hyper_net", "pre_net"]
)
def test_a_second_network_is_refused_whatever_its_key_sounds_like(tmp_path, name):
    sources = [{"model": a, name: b} for a, b in zip(states(2), states(2))]
    refused(tmp_path, sources, f"'{name}' beside 'model'.*key='model'")
    for key in sources[0]:
        close(average(sources, key=key), exact([source[key] for source in sources]))
    with pytest.warns(UserWarning, match="kept as they are"):
        same(average(sources, keep_layout=True)[name], sources[-1][name])


def test_weights_that_are_in_no_state_dict_are_not_lost(tmp_path):
    refused(tmp_path, [{"model": s, "logit_scale": nn.Parameter(torch.rand(()))} for s in states(2)], "'logit_scale'")
    state = {"scale": torch.ones(2), "array": torch.ones(2).numpy(), "encoder": {"w": torch.ones(2)}}
    refused(tmp_path, [{"model": state}], "'array', 'encoder' lie among", key="model")


@pytest.mark.parametrize("other", ["model_1.safetensors", "scaler_net.bin", "2_Dense/model.safetensors"])
@pytest.mark.parametrize("inner", ["", "policy"])
def test_a_second_network_in_a_folder_is_refused_and_each_can_be_chosen(tmp_path, other, inner):
    folders, models, heads = [tmp_path / "1", tmp_path / "2"], states(2), states(2)
    for folder, state, head in zip(folders, models, heads):
        (folder / inner / other).parent.mkdir(parents=True)
        save_file(state, folder / inner / "model.safetensors")
        save_file(head, folder / inner / other)
    name, prefix = other.partition("/")[0].partition(".")[0], inner and f"{inner}."
    refused(tmp_path, folders, f"'{name}' beside.*key='{prefix}model.safetensors'", key=inner or None)
    close(average(folders, key=f"{prefix}model.safetensors"), exact(models))
    close(average(folders, key=f"{prefix}{name}"), exact(heads))


def test_optimizers_averages_and_other_formats_are_no_second_network(tmp_path):
    folders, sources = [tmp_path / "1", tmp_path / "2"], states(2)
    ema = started(net(), update_every=1)
    for folder, state in zip(folders, sources):
        (folder / "checkpoint-5").mkdir(parents=True)
        for name in ("model.safetensors", "model.fp16.safetensors", "checkpoint-5/model.safetensors"):
            save_file(state, folder / name)
        torch.save(state, folder / "pytorch_model.bin")
        torch.save(adam(net()), folder / "adam.pt")
        torch.save(ema.state_dict(), folder / "custom_checkpoint_0.pkl")
        (folder / "model.onnx").write_text("a graph")
    close(average(folders), exact(sources))
    beside = {"adam": adam(net()), "moments": adam(net())["state"], "smoothed": ema.state_dict()}
    close(average([{"model": state, **beside} for state in sources]), exact(sources))


def test_an_optimizer_alone_is_no_model(tmp_path):
    refused(tmp_path, [adam(net())], "holds no weights")
    refused(tmp_path, [{"model": copied(net()), "adam": adam(net())}], "no weights under", key="adam.state.0")


@pytest.mark.parametrize(
    "form", ["optimizer.state.{moment}.{name}", "opt.state.{name}.{moment}", "optimizer.{moment}.{name}"]
)
def test_moments_under_flat_keys_are_not_in_the_mean(tmp_path, form):
    sources, moments = states(2), ("exp_avg", "exp_avg_sq", "step")
    for index, state in enumerate(sources):
        flat = {form.format(moment=m, name=name): torch.rand(4) for m in moments for name in ("0.weight", "0.bias")}
        dcp.save(state | flat, checkpoint_id=tmp_path / str(index))
    close(average([tmp_path / "0", tmp_path / "1"]), exact(sources))


def test_a_checkpoint_that_would_count_twice_is_refused(tmp_path):
    first, second = states(2)
    paths = written(tmp_path, [first, second, {"model": second, "epoch": 3}], "plain", "safetensors")
    refused(tmp_path, paths, r"step-1 and .*step-2 hold the same weights")
    close(average(paths, [1, 1, 0]), exact([first, second]))
    model = net()
    refused(tmp_path, [model.state_dict(), model.state_dict()], "share their memory")


@pytest.mark.parametrize("name", ["model", "generator"])
def test_a_mean_of_averages_gets_the_buffers_of_their_model(name):
    model = net()
    sources = [
        {name: raw, "ema": {key: x + 1 for key, x in raw.items() if "weight" in key}} for raw in states(2, model)
    ]
    close(average(sources, key="ema"), exact([source[name] | source["ema"] for source in sources]))


def test_a_mean_of_our_own_states_gets_the_frozen_weights_of_their_model():
    model, sources, expected = net(), [], []
    model[0].requires_grad_(False)
    shift(model)
    ema = started(model, update_every=1, trainable_only=True)
    for _ in range(2):
        run(ema, 2)
        sources.append({"model": copied(model), "ema": copied(ema)})
        expected.append(copied(ema.weights()))
    close(average(sources, key="ema"), exact(expected))


def test_the_newest_of_an_equal_mean_gives_the_counters_and_the_layout(tmp_path):
    (tmp_path / "run").mkdir()
    for step in (8, 9, 10):
        torch.save({"model": net().state_dict(), "step": step}, tmp_path / "run" / f"ckpt_{step}.pt")
    by_a_shell = sorted(map(str, (tmp_path / "run").iterdir()))
    for sources in ([str(tmp_path / "run")], [str(tmp_path / "run" / "ckpt_*.pt")], by_a_shell):
        assert main(["average", *sources, "--keep-layout", "--overwrite", "-o", str(tmp_path / "mean.pt")]) == 0
        assert torch.load(tmp_path / "mean.pt")["step"] == 10


@pytest.mark.parametrize("key", [None, "ema", "ema.pt"])
def test_a_file_of_averaged_parameters_gets_the_buffers_of_the_model_beside_it(tmp_path, key):
    model, averaged = net(), dict(net().requires_grad_(False).named_parameters())
    model[1].running_mean.normal_()
    torch.save(model.state_dict(), tmp_path / "model.pt")
    torch.save(averaged, tmp_path / "ema.pt")
    same(extract(tmp_path, key=key), model.state_dict() | averaged)
    same(average([tmp_path], key=key or "ema"), model.state_dict() | averaged)


@pytest.mark.parametrize("library", ["ema-pytorch", "torch-ema"])
def test_the_mean_of_another_librarys_averages_is_a_model(library):
    sources, expected = [], []
    for model, averaged in ((net(), net()), (net(), net())):
        kept = {"initted": torch.tensor(True), "step": torch.tensor(500)}
        kept |= {f"ema_model.{key}": value for key, value in averaged.state_dict().items()}
        if library == "torch-ema":
            kept = {"decay": 0.9, "num_updates": 500, "shadow_params": [each.data for each in averaged.parameters()]}
        sources.append({"model": model.state_dict(), "ema": kept})
        expected.append(averaged.state_dict())
    close(average(sources, key="ema"), exact(expected), 1e-6)


@pytest.mark.parametrize(
    ("file", "setting", "values", "cause"),
    [
        ("config.json", "id2label", [{"0": "cat", "1": "dog"}, {"0": "dog", "1": "cat"}], "id2label"),
        ("adapter_config.json", "base_model_name_or_path", ["org/base", "org/instruct"], "base model"),
        ("adapter_config.json", "projection_prng_key", [1, 2], "projection_prng_key"),
    ],
)
def test_models_whose_configs_show_them_unrelated_are_refused(tmp_path, file, setting, values, cause):
    folders = [tmp_path / "a", tmp_path / "b"]
    for folder, value in zip(folders, values):
        folder.mkdir()
        save_file(net().state_dict(), folder / "model.safetensors")
        (folder / file).write_text(json.dumps({setting: value}))
    with pytest.raises(ValueError, match=cause):
        average(folders)
