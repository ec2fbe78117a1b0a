"""The checkpoints in the folder of a run."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from .._base.errors import names, warn
from . import _folders, _numbering

# The number of the process that wrote a file, as in mp_rank_01_model_states.pt and consolidated.01.pth.
_PROCESS = re.compile(r"(?<![a-z])(?:rank|shard|consolidated)[-_.]?\d+")


def checkpoints(folder: Path, out: Path, key: str | None) -> list[Path]:
    """The numbered checkpoints in a folder. Empty if it is a model's own."""
    if not folder.is_dir() or _folders.is_distributed(folder):
        return []
    nested = [path for path in _folders.visible(folder) if _has_models_in_subfolders(path, key)]
    members = {*_folders.members(folder).values(), *nested}
    found = sorted(path for path in members if Path(os.path.abspath(path)) != out)
    found = [path for path in found if not _folders.is_training_state(path)]
    numbered = [path for path in found if re.search(r"\d", path.name) and not _folders.is_usual(path)]
    # Beside a plain series, best_acc_91.pt or a folder of saved samples is no part of it.
    models = [path for path in numbered if path.is_file() or path in nested or _folders.usual_weights(path)]
    numbered = list(filter(_numbering.is_numbered, models)) or numbered
    if not numbered or (_folders.usual_weights(folder) and not any(path.is_dir() for path in numbered)):
        return []
    _check_one_series(folder, numbered)
    if out.exists() and out.parent.samefile(folder) and _numbering.ranks([*numbered, out]):
        raise ValueError(f"{out} is named as a checkpoint of the run, so it is not replaced. Choose another place.")
    if unnumbered := [path.name for path in found if path not in numbered and not path.is_symlink()]:
        warn(f"{names(unnumbered)} in {folder} are left out, because they are not numbered as its checkpoints are.")
    return numbered


def remedy(paths: Sequence[Path]) -> str:
    """What to pass in place of these paths: a list, or the pattern of each series among them."""
    advice = "List the checkpoints that you want by name, oldest first, without --last, and with --weights for --decay."
    patterns = {str(path.with_name(re.sub(r"\d+", "[0-9]*", glob.escape(path.name)))) for path in paths}
    matches = {pattern: [Path(match) for match in glob.glob(pattern)] for pattern in sorted(patterns)}
    series = {pattern: found for pattern, found in matches.items() if len(found) > 1}
    # To offer only some of the series would lead the user to take the wrong one.
    if series and all(set(found) <= set(paths) and _numbering.ranks(found) for found in series.values()):
        return f"{advice} Or pass one series, in quotes: {names(series)}."
    return advice


def _has_models_in_subfolders(path: Path, key: str | None) -> bool:
    """As the checkpoints and the pipelines of diffusers do, or any step of a run if `key` is there to choose."""
    if not path.is_dir() or not os.access(path, os.R_OK):  # Such as lost+found.
        return False
    if key is not None and any(map(_folders.has_weights, _folders.visible(path))):
        return True
    return path.name.startswith("checkpoint") or (path / "model_index.json").is_file()


def _check_one_series(folder: Path, numbered: list[Path]) -> None:
    """Refuse what only looks like a series. It has equal keys and shapes, so nothing later would refuse it."""
    listed = names(path.name for path in numbered)
    if len({tuple(_PROCESS.findall(path.name.lower())) for path in numbered} - {()}) > 1:
        raise ValueError(
            f"{listed} in {folder} are named as the parts that several processes saved of a model. Merge each "
            f"checkpoint's parts first. If each file is a whole model, list the files by name."
        )
    # Names that all differ, as they do with a hash in each, are ordered by the steps that they record.
    if 1 < _numbering.count_forms(numbered) < len(numbered):
        raise ValueError(
            f"{listed} in {folder} are not named alike, so they may be of several runs. {remedy(numbered)}"
        )
