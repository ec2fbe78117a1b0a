"""What the files in a checkpoint's folder are, going by their names."""

import json
import re
from pathlib import Path, PureWindowsPath
from typing import Any

from .._base.errors import names
from ..integration import RAW_FILE
from . import _entries

SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar")  # As in model.pth.tar.
DCP_METADATA = ".metadata"
_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model", "adapter_model", "pytorch_lora_weights")
# In the order in which `from_pretrained` looks, and then where FSDP's checkpoints are.
_USUAL = [
    f"{stem}{kind}{index}" for kind in (".safetensors", ".bin") for stem in _STEMS for index in ("", ".index.json")
]
_USUAL += ["pytorch_model_fsdp.bin", "pytorch_model_fsdp_0"]
_INDEX = re.compile(r"\.index(\.[\w-]+)?\.json$")  # A variant's is named as in model.safetensors.index.fp16.json.
_SHARD = re.compile(r"-\w+-of-\d+\.")
_REGISTERED = re.compile(r"custom_checkpoint_\d+\.pkl|model_\d+\.safetensors|pytorch_model_\d+\.bin")
_SNAPSHOT = "step-*-" + "[0-9a-f]" * 16 + ".safetensors"
_TRAINING_STATE = re.compile(
    r"(opt(?=_?\d*\.pt)|optim|optimizer|(lr_)?scheduler|scaler|sampler|rng|random_states|dl_state_dict"
    r"|training_args|trainer_state)(_states?(_dict)?)?(?![a-z])(?P<rest>[^.]*)"
)


def is_index(path: Path) -> bool:
    return bool(_INDEX.search(path.name))


def is_distributed(path: Path) -> bool:
    return (path / DCP_METADATA).is_file()


def is_plain_folder(path: Path) -> bool:
    return path.is_dir() and not is_distributed(path)


def is_usual(path: Path) -> bool:
    """Whether libraries look for a model's weights under this name."""
    return path.name in _USUAL


def holds_tensors(path: Path) -> bool:
    """Whether this is named as a file that we can read: weights, a shard, an index or the state of training."""
    return path.suffix.lower() in SUFFIXES or is_index(path)


def is_training_state(path: Path, *, surely: bool = False) -> bool:
    """Whether this is named as the state of an optimizer or the like. With `surely`, scaler_net.pt is not."""
    could_be = holds_tensors(path) or path.suffix in ("", ".pkl") or path.name == "trainer_state.json"
    match = _TRAINING_STATE.match(path.name.lower()) if could_be else None
    return match is not None and not (surely and re.search("[a-z]", match["rest"]))


def is_readme(path: Path) -> bool:
    return path.name.lower().partition(".")[0] == "readme"


def check_not_snapshots(path: Path) -> None:
    if path.match(_SNAPSHOT):
        raise ValueError(f"{path} is a post-hoc snapshot. Choose an average with posthoc.synthesize on its folder.")
    if path.is_dir() and any(path.glob(_SNAPSHOT)):
        raise ValueError(f"{path} holds post-hoc snapshots. Choose an average with posthoc.synthesize.")


def visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def usual_weights(folder: Path) -> Path | None:
    """The file, shard index or distributed checkpoint that has a name by which libraries look for it."""
    if is_distributed(folder):
        return folder
    return next((folder / name for name in _USUAL if (folder / name).exists()), None)


def weight_files(folder: Path) -> list[Path]:
    """The files in a folder that are named as weights. An index stands for its shards, and a model for its raw copy."""
    found = [path for path in visible(folder) if holds_tensors(path) and not path.is_dir()]
    found = [path for path in found if not is_training_state(path, surely=True) and not _SHARD.search(path.name)]
    listed = {name for index in filter(is_index, found) for name in map(str, _weight_map(index).values())}
    return [path for path in found if path.name not in listed and path.name != RAW_FILE]


def has_weights(path: Path) -> bool:
    """Whether this is a folder with weights directly in it."""
    try:
        return path.is_dir() and bool(usual_weights(path) or weight_files(path))
    except PermissionError:  # Such as lost+found.
        return False


def members(folder: Path) -> dict[str, Path]:
    """The files and subfolders that hold weights, by the names that `key=` takes: "ema" for ema.safetensors."""
    found: dict[str, Path] = {}
    for path in weight_files(folder):
        name = path.name.partition(".")[0] if is_index(path) else path.stem
        found[path.name if name in found else name] = path
    subfolders = [path for path in visible(folder) if not is_training_state(path, surely=True) and has_weights(path)]
    return found | {path.name: path for path in subfolders}


def model_beside_average(folder: Path) -> Path | None:
    """The weights under a usual name, or else a file such as model.pt that lies beside one such as ema.pt."""
    files = {name: path for name, path in members(folder).items() if path.is_file()}
    named = [path for name, path in files.items() if name in _entries.MODEL_KEYS]
    has_pair = len(named) == 1 and any(map(_entries.names_an_average, files))
    return usual_weights(folder) or (named[0] if has_pair else None)


def registered(folder: Path) -> dict[str, Path]:
    """What Accelerate saves beside the first model, under names that say nothing of what it is."""
    return {path.stem: path for path in visible(folder) if _REGISTERED.fullmatch(path.name)}


def weights(folder: Path) -> Path:
    """The model's weights: under a name that libraries look for, or named as the model, or the only ones there."""
    if usual := usual_weights(folder):
        return usual
    paths = visible(folder)
    if any(folder.glob(f"__*{DCP_METADATA}")):
        raise ValueError(
            f"{folder} was saved with use_collectives=False, whose index for each rank is not read here. Load it with "
            f"torch.distributed.checkpoint, and pass the dict or save it again without that option."
        )
    if any(path.suffix == ".distcp" for path in paths):
        raise ValueError(f"{folder} lacks {DCP_METADATA}, a hidden file that is written last. Restore it.")
    if any(_SHARD.search(path.name) for path in paths) and not any(map(is_index, paths)):
        raise ValueError(f"{folder} has shards but no *.index.json, so it may be incomplete. Restore the index.")
    found = {name: path for name, path in members(folder).items() if not is_training_state(path)}
    files = [path for path in found.values() if not path.is_dir()]
    named = [path for name, path in found.items() if name in _entries.MODEL_KEYS]
    for choices in (named, files, list(found.values())):
        if len(choices) == 1:
            return choices[0]
    if not found:
        held = names(path.name for path in paths) or "nothing"
        raise ValueError(
            f"{folder} holds {held}, and nothing that is named as weights. Leave it out, or pass the checkpoints in it."
        )
    raise ValueError(
        f"{folder} is not the folder of one model: it holds {names(sorted(found, key=_entries.names_an_average))}. "
        f"Choose one with key= (--key), or pass the checkpoints themselves."
    )


def member(index: Path, name: object) -> Path:
    """A file that an index names. It may be a link, as in the Hugging Face cache, but not a path that leads out."""
    if not isinstance(name, str) or PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
        raise ValueError(f"{index} points outside its folder, to {name!r}. Put the shard beside it, and correct it.")
    if not name.isprintable():
        raise ValueError(f"{index} lists a shard with a control character in its name, {name!r}. Restore the index.")
    path = index.parent / name
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing, though {index.name} lists it. Restore it.")
    return path


def shards(index: Path) -> dict[Path, list[str]]:
    """The keys in each shard."""
    keys: dict[str, list[str]] = {}
    for key, name in _weight_map(index).items():
        keys.setdefault(str(name), []).append(key)
    if not keys:
        raise ValueError(f"{index} has no 'weight_map', so it is not a shard index. Restore it.")
    return {member(index, name): keys[name] for name in sorted(keys)}


def _weight_map(index: Path) -> dict[str, Any]:
    weight_map = read_json(index).get("weight_map")
    return weight_map if isinstance(weight_map, dict) else {}


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    value = parse_json(path) if path.is_file() else {}
    if not isinstance(value, dict):
        raise ValueError(f"{path} is not a JSON object. Restore it.")
    return value


def parse_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}). Restore it.") from error
