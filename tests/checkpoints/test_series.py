"""Which checkpoints `python -m emapytree average` takes, in which order. Each holds its own place in the series."""

import ast
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from test_reader import link

from emapytree.__main__ import main
from emapytree.checkpoints import average


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(names, notes=lambda place: {}):
    """Oldest first. The one in place `i` has a 1 at `i`, so that a mean shows the share of each."""
    paths = [
        Path("run", name if name.endswith((".safetensors", ".pt", ".PT", ".pth")) else f"{name}.pt")
        for name in names.split()
    ]
    for place, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        state = {"w": torch.eye(len(paths))[place].clone()}
        if path.suffix == ".safetensors":
            save_file(state, path, notes(place))
        else:
            torch.save({"model": state, **notes(place)}, path)
    return [str(path) for path in paths]


def shares(*arguments):
    """None if it is refused."""
    if main(["average", *arguments, "-o", "mean.safetensors", "--overwrite", "--quiet"]):
        return None
    return [round(share, 5) for share in load_file("mean.safetensors")["w"].tolist()]


CLEAR = [
    "ep9_iter900 ep10_iter100 ep10_iter200",
    "acc_91_ep_9 acc_89_ep_10 acc_90_ep_11",
    "5e4 1e5 2e5",
    "step_5e+04 step_1.5e+05 step_1e+06",
    "tokens_500k tokens_1M tokens_1.5M",
    "ckpt_8.PT ckpt_9.PT ckpt_10.PT",
    "step_8/model.pt step_9/model.pt step_10/model.pt",
    "8/weights.pth 9/weights.pth 10/weights.pth",
    "weights.08-0.31 weights.09-0.35 weights.10-0.29",
    "model_800_steps model_900_steps model_1000_steps",
    "step_19000000 step_20000000 step_21000000",
    "top1_76_e8 top1_71_e9 top1_75_e10",
    "top176_8 top171_9 top175_10",
    "f1=91-8 f1=85-9 f1=89-10",
    "lr1e-3_8 lr1e-4_9 lr5e-05_10",
    "reward=-5_8 reward=12_9 reward=-2_10",
    "2026-11-30_23-10-00 2026-12-01_04-00-00 2026-12-01_09-30-00",
    "20261130_2310 20261201_0400 20261201_0930",
    "stage1_step800 stage1_step900 stage2_step1000",
    "epoch_3_900 epoch_3_1000 epoch_4_100",
    "ep0-ba900-rank0 ep0-ba1000-rank0 ep1-ba1100-rank0",
    "ckpt_1_step_800 ckpt_1_step_900 ckpt_2_step_1000",
    "model.ckpt-800 model.ckpt-900 model.ckpt-1000",
]
DOUBTFUL = [
    "30-11-2026_ep9 01-12-2026_ep10 02-12-2026_ep11",
    "resnet50.8 resnet50.9 resnet50.10",
    "model_8_91 model_9_85 model_10_89",
    "best_acc_900 best_acc_1300 best_acc_2100",
    "1790000007_91 1790003301_85 1790009962_89",
    "30-11-2026 01-12-2026 02-12-2026",
    "91_8 85_9 89_10",
    "89_8 91_9 90_10",
    "acc_91 acc_85 acc_89",
    "dsc85.7 dsc85.1 dsc85.3",
    "loss0.31 loss0.35 loss0.29",
    "stage1_step800 stage1_step900 stage2_step100",
    "20261130_step900 20261201_step100 20261202_step200",
    "model_800_steps_91 model_900_steps_85 model_1000_steps_89",
    "8epoch_91 9epoch_85 10epoch_89",
    "ckpt_1_step_900 ckpt_2_step_300 ckpt_2_step_600",
    "model_1_600steps model_1_900steps model_2_600steps",
    "model.8.0.52 model.9.0.31 model.10.0.44",
    "warmup_9 main_1 main_2",
    "a3f9c2 07be11 5d20aa",
]


@pytest.mark.parametrize("names", CLEAR)
def test_names_that_leave_no_doubt_give_the_order(names):
    save(names)
    as_a_shell_lists_them = sorted(map(str, Path("run").iterdir()))
    for given in (["run"], ["run/*"], as_a_shell_lists_them):
        assert shares(*given, "--last", "2") == [0, 0.5, 0.5]
        assert shares(*given, "--decay", "0.25") == [0.0625, 0.1875, 0.75]


@pytest.mark.parametrize("names", DOUBTFUL)
def test_names_that_leave_doubt_need_a_list(names, capsys):
    paths = save(names)
    for given in (["run"], ["run/*"], sorted(paths)):
        assert shares(*given, "--last", "2") is None
        assert "List the checkpoints" in capsys.readouterr().err
    assert shares(*paths, "--decay", "0.25") == (None if paths == sorted(paths) else [0.0625, 0.1875, 0.75])
    assert shares(*paths, "--weights", "1", "3", "12") == [0.0625, 0.1875, 0.75]


@pytest.mark.parametrize("names", [*DOUBTFUL[::4], "zeta best alpha"])
@pytest.mark.parametrize("notes", [lambda i: {"global_step": 10**i}, lambda i: {"epoch": i, "step": 9 - i}])
def test_the_steps_that_checkpoints_record_give_the_order(names, notes):
    save(names, notes)
    assert shares("run/*", "--last", "2") == [0, 0.5, 0.5]


def test_steps_in_a_header_or_in_the_trainers_state():
    save("b.safetensors a.safetensors", lambda place: {"ss_steps": str(place)})
    assert shares("run/*", "--last", "1") == [0, 1]
    for place, path in enumerate(save("y/model.safetensors x/model.safetensors")):
        Path(path).with_name("trainer_state.json").write_text(json.dumps({"global_step": place}), "utf-8-sig")
    assert shares("run/?", "--last", "1") == shares("run/*/model.safetensors", "--last", "1") == [0, 1]


def test_names_and_recorded_steps_that_disagree_are_refused(capsys):
    paths = save("model_91 model_85 model_89", lambda place: {"step": place})
    assert shares("run", "--last", "2") is None
    assert "by the steps that they record" in capsys.readouterr().err
    assert shares(*paths[1:]) == [0, 0.5, 0.5]
    assert shares(*paths, "--weights", "1", "1", "2") == [0.25, 0.25, 0.5]


def test_a_constant_that_is_recorded_as_a_step_says_nothing():
    save("8 9 10", lambda place: {"steps": 1000})
    assert shares("run", "--last", "2") == [0, 0.5, 0.5]


def test_numbered_folders_count_too():
    save("epoch_1/step_900 epoch_2/step_100 epoch_2/step_200")
    assert shares("run/*/*.pt", "--last", "2") == [0, 0.5, 0.5]


def test_each_weight_stays_with_its_source(capsys):
    eight, nine, ten = save("ckpt_8 ckpt_9 ckpt_10")
    assert shares("run/ckpt_*.pt", "--weights", "0", "0", "1") == [0, 0, 1]
    assert shares(nine, ten, eight, "--last", "3", "--weights", "1", "3", "4") == [0.5, 0.125, 0.375]
    assert shares(nine, ten, eight, "--last", "2", "--weights", "1", "3", "4") == [0, 0.25, 0.75]
    assert shares("run", "--last", "2", "--weights", "1", "3") == [0, 0.25, 0.75]
    assert not capsys.readouterr().err
    assert shares(ten, eight, nine, "--weights", "0", "0", "1") is None
    assert "Put the pattern in quotes" in capsys.readouterr().err


def test_a_link_to_another_source_counts_once():
    paths = save("ckpt_1 ckpt_2")
    link(Path("run/last.pt"), Path("ckpt_2.pt"))
    assert shares("run/*.pt") == shares("run/*.pt", "--last", "2") == shares("run") == [0.5, 0.5]
    assert shares("run/ckpt_*.pt", paths[1]) == [0.5, 0.5]
    with pytest.raises(ValueError, match=r"last\.pt hold the same weights"):
        average([*paths, "run/last.pt"])


@pytest.mark.parametrize("options", [[], ["--last", "2"], ["--decay", "0.5"], ["--weights", "1", "1", "1"]])
def test_a_copy_of_the_last_checkpoint_is_refused(options, capsys):
    first, second = save("step=2 step=3")
    torch.save(torch.load(second) | {"saved_at": "the end"}, "run/last.pt")
    assert shares(first, second, "run/last.pt", *options) is None
    assert "hold the same weights" in capsys.readouterr().err
    assert shares("run") == [0.5, 0.5]


def test_a_decay_in_python_refuses_sources_whose_names_are_out_of_order():
    paths = save("step-8 step-9 step-10")
    with pytest.raises(ValueError, match="oldest first"):
        average(sorted(paths), 0.25)
    assert average(paths, 0.25)["w"].tolist() == [0.0625, 0.1875, 0.75]


def test_a_checkpoint_with_no_number_is_no_part_of_a_run(capsys):
    save("lora-000001.safetensors lora-000002.safetensors lora.safetensors")
    assert shares("run") == [0.5, 0.5, 0]
    assert "'lora.safetensors' in run are left out" in capsys.readouterr().err


@pytest.mark.parametrize("names", ["ckpt_8 ckpt_9 ckpt_10 last", "model_1 model_2 model_best", "best epoch_1 epoch_2"])
def test_a_shells_alphabetical_list_is_not_taken_for_an_order(names):
    assert shares(*sorted(save(names)), "--last", "2") is None


def test_the_state_of_training_is_no_part_of_the_series():
    save("model_1 model_2")
    for step in (1, 2):
        torch.save({"state": {"w": torch.ones(2)}}, f"run/optimizer_{step}.pt")
    assert shares("run") == [0.5, 0.5]


def test_what_is_numbered_beside_a_plain_series_is_left_out_and_named(capsys):
    save("opt-125m_1 opt-125m_2 samples_2/latents best_acc_91")
    assert shares("run") == [0.5, 0.5, 0, 0]
    assert "'best_acc_91.pt', 'samples_2' in run are left out" in capsys.readouterr().err


def test_a_record_that_cannot_be_read_is_named_if_it_was_needed(capsys):
    Path(save("b a", lambda place: {"step": place})[0]).write_bytes(b"")
    assert shares("run/*", "--last", "1") is None
    assert "it is empty" in capsys.readouterr().err


def test_a_damaged_checkpoint_matters_only_if_it_is_chosen():
    Path(save("1 2 3")[0]).write_bytes(b"")
    assert shares("run", "--last", "2") == [0, 0.5, 0.5]
    assert shares("run") is None


def test_a_folder_with_no_series_says_what_it_holds(capsys):
    save("best last")
    assert shares("run", "--last", "2") is None
    assert "holds 'best.pt', 'last.pt'" in capsys.readouterr().err


def test_a_run_of_files_with_another_suffix_is_given_its_pattern(capsys):
    for path in map(Path, save("model_8 model_9 model_10")):
        path.rename(path.with_suffix(".pkl"))
    assert shares("run", "--last", "2") is None
    assert repr(str(Path("run/model_[0-9]*.pkl"))) in capsys.readouterr().err
    assert shares("run/model_[0-9]*.pkl", "--last", "2") == [0, 0.5, 0.5]


@pytest.mark.parametrize("step", ["0{}000", "global_step_{}"])
def test_a_key_reaches_a_model_one_folder_down_in_each_step(step, capsys):
    for path in save(" ".join(f"{step.format(n)}/pretrained_model/model.safetensors" for n in (10, 20, 30))):
        (state := Path(path).parent.with_name("training_state")).mkdir()
        save_file({"state/0/exp_avg": torch.ones(3)}, state / "optimizer_state.safetensors")
    link(Path("run/last"), Path(step.format(30)))
    assert shares("run", "--last", "2", "--key", "pretrained_model") == [0, 0.5, 0.5]
    assert shares("run", "--last", "2") is None
    assert "name that with --key" in capsys.readouterr().err


def test_a_run_of_folders_with_several_models(capsys):
    stem = "diffusion_pytorch_model.safetensors"
    save(" ".join(f"checkpoint-{step}/{name}/{stem}" for step in (9, 10) for name in ("unet", "unet_ema")))
    for step in (9, 10):
        torch.save({}, f"run/checkpoint-{step}/optimizer.bin")
        Path(f"run/checkpoint-{step}/unet_ema/config.json").write_text(json.dumps({"optimization_step": step}))
    assert shares("run", "--key", "unet_ema") == [0, 0.5, 0, 0.5]
    assert main(["average", "run", "--key", "unet_ema", "-o", "out"]) == 0
    assert sorted(path.name for path in Path("out").iterdir()) == ["config.json", stem]
    for key in ([], ["--key", "vae"]):
        assert shares("run", *key) is None
        assert "'unet', 'unet_ema'. Choose one with key=" in capsys.readouterr().err


def test_a_decay_that_was_meant_per_step_is_pointed_out(capsys):
    save("1 2 3")
    assert shares("run", "--decay", "0.5") == [0.25, 0.25, 0.5]
    assert not capsys.readouterr().err
    assert shares("run", "--decay", "0.999") == [0.998, 0.001, 0.001]
    assert "the oldest of the 3 sources makes 99.8%" in capsys.readouterr().err


def test_a_run_of_pipelines():
    for path in save("epoch-9/unet/model.safetensors epoch-10/unet/model.safetensors"):
        Path(path).parent.with_name("model_index.json").write_text("{}")
    assert shares("run", "--last", "1", "--key", "unet") == [0, 1]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("G_9 G_10 D_9 D_10", [[0, 0, 0, 1], [0, 1, 0, 0]]),
        ("9epoch 10epoch valid.acc.ave_3best", [[0, 1, 0]]),
        ("epoch=0-step=9 epoch=1-step=18 last", [[0, 1, 0]]),
    ],
)
def test_a_mixture_of_series_is_refused_with_a_pattern_for_each(names, expected, capsys):
    save(names)
    assert shares("run/*", "--last", "1") is None
    patterns = ast.literal_eval(f"[{capsys.readouterr().err.partition('in quotes: ')[2].strip().rstrip('.')}]")
    assert [shares(pattern, "--last", "1") for pattern in patterns] == expected


@pytest.mark.parametrize("strays", ["resnet50_pretrained", "mixup_epoch5 mixup_epoch6", "avg3"])
def test_a_recorded_step_does_not_make_a_stray_file_part_of_a_run(strays, capsys):
    paths = save(f"epoch_1 epoch_2 {strays}", lambda place: {"epoch": place})
    for options in ([], ["--last", "2"]):
        assert shares("run", *options) is None
        assert repr(str(Path("run/epoch_[0-9]*.pt"))) in capsys.readouterr().err
    assert shares("run/epoch_[0-9]*.pt", "--last", "2") == [0.5, 0.5] + [0] * (len(paths) - 2)


def test_a_run_whose_names_all_differ_goes_by_the_recorded_steps():
    save("a3f9c2 07be11 5d20aa", lambda place: {"step": place})
    assert shares("run", "--last", "2") == [0, 0.5, 0.5]


def test_no_pattern_is_offered_unless_each_series_has_one(capsys):
    save("epoch=1 epoch=2 epoch=1-v1 epoch=2-v1 epoch=3")
    assert shares("run", "--last", "2") is None
    assert "in quotes" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "epochs"), [("seed0 seed1", [12, 7]), ("model_3_91 model_7_85", [None, None]), ("acc_91 acc_85", [0, 0])]
)
def test_an_equal_mean_of_names_that_are_alike_needs_no_order(names, epochs):
    save(names, lambda place: {"epoch": epochs[place]})
    assert shares("run") == [0.5, 0.5]
    assert shares("run", "--last", "1") is None
    assert shares("run", "--weights", "1", "3") is None


def test_a_result_does_not_replace_a_source_that_last_leaves_out():
    oldest = Path(save("model_1 model_2 model_3")[0])
    before = oldest.read_bytes()
    assert main(["average", "run/*.pt", "--last", "2", "-o", str(oldest), "--overwrite"]) == 1
    assert oldest.read_bytes() == before


def test_a_series_in_a_subfolder_is_asked_for(capsys):
    save("version_0/checkpoints/epoch=0 version_0/checkpoints/epoch=1")
    assert shares("run/version_0", "--last", "2") is None
    assert "If it is in a subfolder, pass that" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["mp_rank_0{}_model_states", "consolidated.0{}.pth", "model_world_size_2_rank_{}"])
def test_the_parts_of_one_model_are_not_a_run(name, capsys):
    paths = save(f"{name.format(0)} {name.format(1)}")
    assert shares("run") is None
    assert "the parts that several processes saved" in capsys.readouterr().err
    assert shares(*paths) == [0.5, 0.5]


def test_a_result_does_not_replace_a_checkpoint_of_the_run(capsys):
    newest = Path(save("model_1 model_2 model_3")[-1])
    before = newest.read_bytes()
    assert main(["average", "run", "--last", "2", "-o", str(newest), "--overwrite"]) == 1
    assert "is named as a checkpoint of the run" in capsys.readouterr().err
    assert newest.read_bytes() == before
    for _ in range(2):
        assert main(["average", "run", "--last", "2", "-o", "run/mean_of_2.pt", "--overwrite"]) == 0


def test_sources_after_the_weights_are_refused_with_the_order_that_works(capsys):
    with pytest.raises(SystemExit):
        shares("--weights", "1", "3", *save("1 2"))
    assert "Put the sources first" in capsys.readouterr().err
