"""The raw weights in a checkpoint folder whose model is the average. docs/formats.md describes the two files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from .._base import files
from .._base.errors import warn
from ._callback import Callback
from ._choosing import displaced_weights
from ._state import load_live

RAW_FILE = "raw_weights.safetensors"
AVERAGED_FILE = "model_is_averaged"  # It names the raw file. Releases 0.2 and 0.3 had none, and left it empty.


def save_raw(callbacks: Sequence[Callback], folder: Path, *, write: bool = True) -> None:
    """Write the raw weights into a checkpoint folder if the model lacks them now. Every rank must call.

    Call it inside `saving`, and before the model is written, so that no kill leaves the average alone there.

    Args:
        callbacks: All those of the trainer, which follow one model.
        folder: It is made if need be.
        write: Whether this rank writes.
    """
    weights: dict[str, Tensor] = {}
    metadata = None
    for callback in callbacks:
        if displaced := displaced_weights(callback, callbacks, keep=write):
            weights |= displaced
            metadata = callback._built()._file_metadata()
    if write and weights:
        folder.mkdir(parents=True, exist_ok=True)
        files.write(folder / RAW_FILE, weights, metadata)
        (folder / AVERAGED_FILE).write_text(f"The raw weights are in {RAW_FILE}.\n")
    elif write:  # An earlier run may have written this folder.
        (folder / AVERAGED_FILE).unlink(missing_ok=True)
        (folder / RAW_FILE).unlink(missing_ok=True)


def load_raw(model: Any, folder: Path) -> None:
    """Give a model that was just loaded from a checkpoint folder its raw weights, if the folder's model is the average.

    Args:
        model: The tree that the callbacks follow.
        folder: One that `save_raw` has seen, or any other.

    Raises:
        ValueError: The raw weights have been removed from the folder.
    """
    marker = folder / AVERAGED_FILE
    if (folder / RAW_FILE).exists():
        load_live(model, files.read(folder / RAW_FILE))
    elif marker.exists() and marker.stat().st_size:
        raise ValueError(
            f"The model in {folder} is the average, and {RAW_FILE} is missing, so the run cannot be resumed exactly. "
            f"Restore that file. To go on from the average instead, delete {AVERAGED_FILE}."
        )
    elif marker.exists():
        warn(f"{folder} was written with save_only_model and has no raw weights, so training goes on from the average.")
