"""`checkpoints.average`, against float64."""

import itertools
import json
import math
import os
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from test_huggingface import gpt
from test_reader import limited, sharded
from torch import nn
from transformers import GPT2LMHeadModel

from emapytree import EMAPytree, schedules
from emapytree.checkpoints import average, extract

from helpers import close, copied, net, run, run_script, same, shift

pytestmark = pytest.mark.filterwarnings("ignore:(?!emapytree)")


def states(count=3, model=None):
    model = net() if model is None else model
    return [copied(model) for _ in range(count) if shift(model) is None]


def exact(sources, weights=None):
    weights = [1] * len(sources) if weights is None else weights
    return {
        key: sum(w * s[key].double() for w, s in zip(weights, sources)) / sum(weights) if x.is_floating_point() else x
        for key, x in sources[-1].items()
    }


def training(state):
    adam = {"state": {0: {"exp_avg": torch.rand(4, 3), "step": torch.tensor(3.0)}}, "param_groups": [{"lr": 0.1}]}
    return {"model": state, "ema": copied(net()), "optimizer": adam, "loss": torch.rand(5), "epoch": 3}


WRITERS = {
    "plain": torch.save,
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "training": lambda state, path: torch.save(training(state), path),
    "wrapped": lambda state, path: torch.save({"state_dict": {f"module._orig_mod.{k}": state[k] for k in state}}, path),
    "distributed": lambda state, path: dcp.save(training(state), checkpoint_id=path),
    "safetensors": save_file,
}


def written(folder, sources, *forms):
    paths = [folder / f"step-{index}" for index in range(len(sources))]
    for source, path, form in zip(sources, paths, itertools.cycle(forms or ["plain"])):
        WRITERS[form](source, path)
    return paths


@pytest.mark.parametrize("out", [None, "mean.safetensors", "mean.pt", "new/mean"])
@pytest.mark.parametrize("weights", [None, [1, 0, 2, 0.5, 3, 1], [-2, 1, 1, 1, 1, 4]])
def test_sources_of_every_form_mix(tmp_path, weights, out):
    sources = states(len(WRITERS))
    found = average(written(tmp_path, sources, *WRITERS), weights, out=out and tmp_path / out)
    if out:
        assert found == tmp_path / out
        found = (
            torch.load(found)
            if out == "mean.pt"
            else load_file(found / "model.safetensors" if found.is_dir() else found)
        )
    close(found, exact(sources, weights), 1e-6)
    assert {key: x.dtype for key, x in found.items()} == {key: x.dtype for key, x in sources[0].items()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_rounded_once(dtype):
    sources = [{"w": torch.randn(10000).to(dtype)} for _ in range(40)]
    wanted = exact(sources)["w"]
    assert (average(sources)["w"] - wanted).norm() < 1.001 * (wanted.to(dtype) - wanted).norm()


def test_a_difference_of_running_means_keeps_its_digits():
    sources = [{"w": 1 + 1e-4 * torch.randn(1000)} for _ in range(2)]
    same(average(sources, [-9999, 10000]), {"w": exact(sources, [-9999, 10000])["w"].float()})


@pytest.mark.parametrize("weights", [None, [0.1, -0.7, 3]])
@pytest.mark.parametrize("form", ["plain", "distributed"])
def test_what_is_equal_everywhere_is_carried_exactly(tmp_path, weights, form):
    state = {
        "float": torch.randn(1000),
        "double": torch.randn(9, dtype=torch.float64),
        "mask": torch.tensor([-math.inf, math.inf, 0.1, 3e38, 3e38]),
        "complex": torch.randn(3, dtype=torch.complex64),
        "large": torch.tensor([2**62 + 1, -3]),
        "flags": torch.tensor([True, False]),
        "empty": torch.ones(0, 3),
        "scalar": torch.tensor(0.1),
        "channels last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "a slice": torch.randn(9, 9)[2:7:2, 1:],
        "expanded": torch.randn(3).expand(4, 3),
    }
    same(average(written(tmp_path, [state] * 3, form), weights), state)
    same(load_file(average([state] * 3, weights, out=tmp_path / "mean.safetensors")), state)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("weights", [None, [1, 2, 3], [-1, 1, 2]])
def test_a_frozen_tensor_beside_a_trained_one_is_carried_exactly(dtype, weights):
    frozen = (torch.randn(64) * (torch.rand(64) > 0.5)).to(dtype)
    found = average([{"frozen": frozen, "head": torch.randn(64).to(dtype)} for _ in range(3)], weights)
    assert torch.equal(found["frozen"], frozen)


def test_a_shared_infinity_is_kept_and_a_source_with_no_weight_does_not_count():
    sources = [{"w": torch.tensor(x)} for x in ([-math.inf, 1.0, 3e38], [-math.inf, 2.0, -3e38], [math.nan] * 3)]
    same(average(sources, [1, 1, 0]), {"w": torch.tensor([-math.inf, 1.5, 0.0])})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("frozen", [1000, 300001])
def test_large_tensors_of_which_some_values_are_frozen(tmp_path, dtype, frozen):
    sources = [{"before": torch.ones(3), "w": torch.randn(300001).to(dtype)} for _ in range(7)]
    for source in sources:
        source["w"][:frozen] = sources[0]["w"][:frozen]
    found = average(written(tmp_path, sources, "plain", "safetensors"))
    close(found, exact(sources), 4 * torch.finfo(dtype).eps)
    assert torch.equal(found["w"][:frozen], sources[0]["w"][:frozen])
    same(found, average(sources))


@pytest.mark.parametrize("weights", [None, [1, 2, 3, 4], [-1, 1, 1, 2]])
def test_tensors_of_many_sizes_and_dtypes_in_any_order(tmp_path, weights):
    dtypes, sizes = [torch.float32, torch.bfloat16, torch.float32, torch.float64], [1, 32, 7, 0, 33, 100, 20]
    sources = [{str(i): torch.randn(sizes[i % 7]).to(dtypes[i % 4]) for i in range(60)} for _ in range(4)]
    frozen = {key: value for key, value in sources[0].items() if int(key) % 5 == 0}
    sources = [dict(reversed(s.items())) | frozen if i % 2 else s | frozen for i, s in enumerate(sources)]
    mixed = [sources[0], *written(tmp_path, sources[1:], "plain", "safetensors", "safetensors")]
    found = load_file(average(mixed, weights, out=tmp_path / "mean.safetensors"))
    for key, wanted in exact(sources, weights).items():
        close({key: found[key]}, {key: wanted}, 4 * torch.finfo(found[key].dtype).eps)
    same({key: found[key] for key in frozen}, frozen)


STRAY = {"class_weights": torch.ones(2)}


@pytest.mark.parametrize(
    ("build", "key"),
    [
        (lambda s: {"params": STRAY, "model_dict": s}, "model_dict"),
        (lambda s: {"weights": STRAY, "generator": s, "ema": s}, "generator"),
        (lambda s: {"aux": {"model": STRAY}, "generator": s}, "generator"),
        (lambda s: {"params": STRAY, **s}, ""),
    ],
)
def test_a_stray_entry_is_not_taken_for_the_model(build, key):
    sources = states(2)
    with pytest.raises(ValueError, match=f"several sets of weights: {key!r}.*key="):
        average(map(build, sources))
    close(average(map(build, sources), key=key), exact(sources))


def test_the_largest_entry_may_have_a_name_with_other_uses():
    sources = states(2)
    close(
        average([{"params": s, "params_ema": copied(net(9)), "loss": torch.rand(3)} for s in sources]), exact(sources)
    )


def test_logs_and_settings_are_not_taken_for_weights():
    notes = {"metrics": {"by_class": torch.rand(3)}, "hyper_parameters": {"prior": torch.ones(2, 3)}}
    models = states(2)
    close(average([{"model": state, **notes} for state in models]), exact(models))


def test_a_kept_layout_names_the_average_that_a_lightning_callback_would_evaluate():
    sources = [{"state_dict": state, "callbacks": {"emapytree": {"ema": copied(net(9))}}} for state in states(2)]
    with pytest.warns(UserWarning, match=r"'callbacks\.emapytree\.ema', which are kept as they are"):
        average(sources, keep_layout=True)


@pytest.mark.parametrize("name", ["model", "ema"])
def test_a_key_that_names_a_file_and_an_entry_in_it_means_the_entry(tmp_path, name):
    checkpoint = dict(zip(["model", "ema"], states(2)))
    torch.save(checkpoint, tmp_path / f"{name}.pt")
    same(average([tmp_path], key=name), checkpoint[name])


def test_our_own_states_give_the_mean_of_their_averages(tmp_path):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    ema, averages = EMAPytree(model, schedule=0.5), []
    for index in range(3):
        run(ema, 2)
        averages.append(ema.weights())
        ema.save(tmp_path / str(index) / "ema.safetensors")
        save_file(copied(model), tmp_path / str(index) / "model.safetensors")
    close(average(sorted(tmp_path.glob("*/ema.safetensors"))), exact(averages))
    close(average(sorted(tmp_path.iterdir()), key="ema"), exact(averages))
    ema.load(average(sorted(tmp_path.glob("*/ema.*")), out=tmp_path / "kept.safetensors", keep_layout=True))
    close(ema.weights(), exact(averages))


def test_lora_files_of_different_strengths_are_refused(tmp_path):
    def lora(alpha):
        factors = {"q.lora_down.weight": torch.rand(2, 4), "q.lora_up.weight": torch.rand(4, 2)}
        return factors | {"q.alpha": torch.tensor(alpha), "gate.alpha": torch.rand(())}

    with pytest.raises(ValueError, match=r"'q\.alpha' is 4\.0 in .*step-0, but 1\.0"):
        average(written(tmp_path, [lora(4.0), lora(1.0)], "safetensors"))
    sources = [lora(4.0), lora(4.0)]
    close(average(sources), exact(sources))
    for name, alpha in (("a", 4), ("b", 1)):
        config = json.dumps({"unet.lora_alpha": alpha})
        save_file({"q.lora_A.weight": torch.rand(2, 4)}, tmp_path / name, {"lora_adapter_metadata": config})
    with pytest.raises(ValueError, match="lora_alpha is 4"):
        average([tmp_path / "a", tmp_path / "b"])


def test_the_metadata_that_all_sources_agree_on_is_kept(tmp_path):
    paths = [tmp_path / f"{index}.safetensors" for index in range(2)]
    for index, (path, state) in enumerate(zip(paths, states(2))):
        save_file(state, path, {"ss_network_dim": "4", "ss_epoch": str(index), f"only {index}": "x"})
    with safe_open(average(paths, out=tmp_path / "mean.safetensors"), "pt") as file:
        assert file.metadata() == {"format": "pt", "ss_network_dim": "4"}


def test_the_versions_of_modules_are_kept(tmp_path):
    state = net().state_dict()
    paths = written(tmp_path, [{"model": state, "ema": net().state_dict()}] * 2)
    for found in (average(paths), torch.load(average(paths, out=tmp_path / "mean.pt")), extract(paths[0])):
        assert found._metadata == state._metadata


def test_a_source_without_its_model_is_not_replaced_by_its_average():
    first, second = states(2)
    with pytest.raises(ValueError, match=r"under 'model', but sources\[1\] under 'ema'"):
        average([{"model": first, "ema": second}, {"ema": second}])
    close(average([{"ema": first}, second]), exact([first, second]))


def test_a_tied_weight_may_have_one_name_or_all():
    a, b = torch.rand(2), torch.rand(2)
    whole, short = {"in": a, "out": a}, {"in": b}
    close(average([whole, short]), {"in": (a + b) / 2})
    close(average([short, whole]), {"in": (a + b) / 2, "out": (a + b) / 2})
    with pytest.raises(ValueError, match="unexpected 'out'"):
        average([{"in": a, "out": a.clone()}, short])


@pytest.mark.parametrize(
    "schedule",
    [0.7, schedules.Uniform(), schedules.PowerFunction(0.1), schedules.Debiased(0.9), lambda t: 1 - 1 / (t + 3)],
)
def test_a_schedule_gives_what_its_average_would_have_been(schedule):
    sources, model = states(8), net()
    ema = EMAPytree(model, schedule=schedule)
    for source in sources:
        model.load_state_dict(source)
        ema.update()
    close(average(sources, schedule), ema.weights())


def test_a_generator_may_reuse_one_model_and_no_source_is_changed():
    sources, model = states(), net()
    before = list(map(copied, sources))
    close(average(model.state_dict() for source in sources if model.load_state_dict(source)), exact(sources))
    shift(average(sources[:1])), shift(average(sources))
    torch.testing.assert_close(sources, before, rtol=0, atol=0)


def test_a_key_chooses_among_several_models(tmp_path):
    first, second = states(2), states(2)
    paths = written(tmp_path, [{"generator": a, "critic": b} for a, b in zip(first, second)])
    with pytest.raises(ValueError, match=r"step-0 has several.*'generator', 'critic'.*key="):
        average(paths)
    close(average(paths, key="critic"), exact(second))


@pytest.mark.parametrize(
    ("change", "match"),
    [
        (lambda s: s.pop("3.bias"), r"step-1 does not match.*lacks '3\.bias'"),
        (lambda s: s.update(more=torch.ones(2)), "step-1 does not match.*unexpected 'more'"),
        (lambda s: s.update({"3.bias": torch.ones(1)}), r"'3\.bias' has shape \(1,\) in .*step-1"),
        (lambda s: s.update({"3.bias": torch.ones(2).long()}), r"'3\.bias' has dtype torch\.int64 in .*step-1"),
        (lambda s: s.update({"3.bias": torch.ones(2).to_sparse()}), r"step-1: '3\.bias' is sparse"),
        (lambda s: s.update({"3.bias": torch.ones(2).to(torch.float8_e4m3fn)}), r"'3\.bias' in .*step-1 is quantized"),
        (lambda s: s.clear(), "step-1 holds no weights"),
    ],
)
def test_a_mismatch_names_the_file_and_the_key_before_anything_is_written(tmp_path, change, match):
    sources = states()
    change(sources[1])
    paths = written(tmp_path, sources)
    with pytest.raises(ValueError, match=match):
        average(paths, out=tmp_path / "new" / "mean")
    assert sorted(tmp_path.iterdir()) == paths


@pytest.mark.parametrize(
    ("sources", "weights", "match"),
    [
        ("run/*.pt", None, "must be a list"),
        ({"w": torch.ones(2)}, None, "must be a list"),
        ([], None, "is empty"),
        ([nn.Linear(1, 1)], None, "Pass its state"),
        (["s3://bucket/a.pt"], None, "is a URL"),
        (None, [1, 2, 3], "3 weights for 2 sources"),
        (None, [1, -1], "not sum to 0"),
        (None, [1, math.nan], "finite"),
        (None, 2, "between 0 and 1"),
        (None, "uniform", "list of numbers"),
    ],
)
def test_bad_arguments(sources, weights, match):
    with pytest.raises((TypeError, ValueError), match=match):
        average(states(2) if sources is None else sources, weights)


@pytest.mark.parametrize("name", ["mean.safetensors", "mean.pt", "mean"])
@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_out_is_replaced_only_when_asked_and_complete(tmp_path, monkeypatch, name, failure):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def fail(path):
        raise failure

    paths, out = written(tmp_path, states()), tmp_path / name
    average(paths, out=out)
    before = contents()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        average(paths[:2], out=out)
    with monkeypatch.context() as patch, pytest.raises(type(failure)):
        patch.setattr(os, "fsync", fail)
        average(paths[:2], out=out, overwrite=True)
    assert contents() == before
    average(paths[:2], out=out, overwrite=True)
    assert contents().keys() == before.keys() and contents() != before


def test_out_never_replaces_a_source(tmp_path):
    paths = written(tmp_path, states())
    with pytest.raises(ValueError, match="replace the source"):
        average(paths, out=paths[0], overwrite=True)


@pytest.mark.parametrize("name", ["model-a-of-2.safetensors", "model.safetensors"])
@pytest.mark.parametrize("source", ["", "model.safetensors.index.json"])
def test_out_neither_replaces_nor_hides_the_shards_of_a_source(tmp_path, source, name):
    folder = sharded(tmp_path / "model")
    with pytest.raises(ValueError, match="replace the source"):
        average([folder / source], out=folder / name, overwrite=True)


@pytest.mark.parametrize("name", ["mean.npz", "mean.gguf", "mean.safetensor", "mean.PT"])
def test_out_that_is_named_as_a_file_does_not_become_a_folder(tmp_path, name):
    with pytest.raises(ValueError, match=r"End it in \.safetensors"):
        average(states(), out=tmp_path / name)


def test_model_folders_that_are_cut_differently_make_one_that_loads(tmp_path):
    model, sources = gpt(), []
    for index, size in enumerate(["1GB", "1KB", "2KB"]):
        shift(model)
        sources.append(copied(model))
        model.save_pretrained(tmp_path / str(index), max_shard_size=size)
        for name in ("tokenizer.json", "spiece.model", "optimizer.pt", "trainer_state.json", "ema.safetensors"):
            (tmp_path / str(index) / name).write_text(str(index))
    out = average([tmp_path / str(index) for index in range(3)], out=tmp_path / "mean")
    close(GPT2LMHeadModel.from_pretrained(out), exact(sources), 1e-6)
    left_out = {path.name for path in (tmp_path / "2").iterdir()} - {path.name for path in out.iterdir()}
    assert left_out == {"optimizer.pt", "trainer_state.json", "ema.safetensors"}
    assert (out / "tokenizer.json").read_text() == "2"
    out = average([tmp_path / "0" / "model.safetensors"], out=tmp_path / "from a file")
    same(GPT2LMHeadModel.from_pretrained(out), sources[0])


def test_adapter_folders(tmp_path):
    model, sources = get_peft_model(gpt(), LoraConfig(r=2, target_modules=["c_attn"])), []
    for index in range(3):
        shift({name: value for name, value in model.named_parameters() if value.requires_grad})
        sources.append(copied(model))
        model.peft_config["default"].lora_alpha = 8 if index < 2 else 16
        model.save_pretrained(tmp_path / str(index), safe_serialization=index > 0)
    out = average([tmp_path / "0", tmp_path / "1"], out=tmp_path / "mean")
    close(PeftModel.from_pretrained(gpt(), out), exact(sources[:2]), 1e-6)
    with pytest.raises(ValueError, match="lora_alpha is 8"):
        average([tmp_path / "1", tmp_path / "2"])


@pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has loaded torch")
def test_distributed_checkpoints_of_two_ranks(tmp_path):
    run_script("save_on_two_ranks", tmp_path)
    expected = {"w": torch.arange(35.0).view(5, 7) * 1.5, "row": torch.full((1, 3), 0.5)}
    same(average([tmp_path / "0", tmp_path / "1"]), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_memory_stays_at_a_few_tensors(tmp_path):
    paths = written(tmp_path, [{str(index): torch.ones(2**20) for index in range(16)}] * 2, "safetensors")
    # Left to itself, glibc keeps a varying number of freed tensors for later use.
    environment = {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": "65536"}
    assert float(run_script("average_and_measure_memory", tmp_path / "mean.safetensors", *paths, **environment)) < 24


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_parameters_and_transposed_tensors_in_any_grad_mode(tmp_path, mode):
    sources = [{"w": nn.Parameter(torch.randn(1500, 301).bfloat16()), "t": torch.randn(600, 500).T} for _ in range(3)]
    expected = average(sources)
    close(expected, exact(sources), 4e-3)
    with mode():
        same(average(sources), expected)
        same(load_file(average(written(tmp_path, sources), out=tmp_path / "mean.safetensors")), expected)


@pytest.mark.parametrize("name", ["mean.pt", "mean.safetensors", "mean"])
def test_a_disk_that_fills_up_is_reported(tmp_path, name):
    with limited("RLIMIT_FSIZE", 2**22), pytest.raises(OSError, match=r"Could not write.*File too large"):
        average([{"w": torch.ones(2**21)}], out=tmp_path / name, progress=False)
    assert not list(tmp_path.iterdir())


def test_the_progress_bar(capsys, tmp_path):
    average(states(), progress=False)
    assert not capsys.readouterr().err
    average(states())
    assert "100%" in capsys.readouterr().err
    gpt().save_pretrained(tmp_path / "model", max_shard_size="1KB")
    average([tmp_path / "model"] * 2, out=tmp_path / "mean")
    assert "average: 100%" in capsys.readouterr().err.split("\r")[-1]
