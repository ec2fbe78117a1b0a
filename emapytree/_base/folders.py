"""Which files of a model's folder hold its weights."""

from pathlib import Path, PureWindowsPath

from . import files
from .errors import names

SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar")  # As in model.pth.tar.
INDEX = ".index.json"
DCP_METADATA = ".metadata"
_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model", "adapter_model", "pytorch_lora_weights")
# In the order in which `from_pretrained` looks, and then where FSDP's checkpoints are.
_USUAL = [f"{stem}{suffix}{index}" for suffix in (".safetensors", ".bin") for stem in _STEMS for index in ("", INDEX)]
_USUAL += ["pytorch_model_fsdp.bin", "pytorch_model_fsdp_0"]


def is_usual(path: Path) -> bool:
    """Whether libraries look for a model's weights under this name."""
    return path.name in _USUAL


def usual_weights(folder: Path) -> Path | None:
    """The file, shard index or distributed checkpoint that has a name by which libraries look for it."""
    if (folder / DCP_METADATA).is_file():
        return folder
    return next((folder / name for name in _USUAL if (folder / name).exists()), None)


def model_folder(path: Path) -> Path | None:
    """The folder with the config of these weights, given as that folder or as the usual file in it."""
    if path.is_dir():
        return None if (path / DCP_METADATA).exists() else path
    return path.parent if is_usual(path) and usual_weights(path.parent) == path else None


def weights(folder: Path) -> Path:
    """Like `usual_weights`, or else the only one that there is."""
    if usual := usual_weights(folder):
        return usual
    visible = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    found = [path for path in visible if path.name.endswith(INDEX)] or [p for p in visible if p.suffix in SUFFIXES]
    if any(path.suffix == ".distcp" for path in visible):
        raise ValueError(f"{folder} lacks {DCP_METADATA}, a hidden file that is written last. Restore it.")
    if len(found) == 1 and "-of-" not in found[0].name:
        return found[0]
    if found and all("-of-" in path.name for path in found):
        raise ValueError(f"{folder} has shards but no *{INDEX}, so it may be incomplete. Restore the index.")
    held = names(path.name for path in found or visible) or "nothing"
    raise ValueError(f"{folder} is not the folder of one model: it holds {held}. Pass the checkpoints themselves.")


def member(index: Path, name: object) -> Path:
    """A file that an index names. It may be a link, as in the Hugging Face cache, but not a path that leads out."""
    if not isinstance(name, str) or PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
        raise ValueError(f"{index} points outside its folder, to {name!r}. Put the shard beside it, and correct it.")
    if not (path := index.parent / name).is_file():
        raise FileNotFoundError(f"{path} is missing, though {index.name} lists it. Restore it.")
    return path


def shards(index: Path) -> dict[Path, list[str]]:
    """The keys in each shard."""
    weight_map = files.read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ValueError(f"{index} has no 'weight_map', so it is not a shard index. Restore it.")
    keys: dict[str, list[str]] = {}
    for key, name in weight_map.items():
        keys.setdefault(str(name), []).append(key)
    return {member(index, name): keys[name] for name in sorted(keys)}
