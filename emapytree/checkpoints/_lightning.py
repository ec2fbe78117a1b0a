"""Where our callback keeps its averages in a Lightning checkpoint. It is here to be read without Lightning."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import _unpickling

MARK = "emapytree_step"  # In a weights-only checkpoint that holds the average.
NO_RAW_WEIGHTS = "The checkpoint has the weights alone, and those are the average. Use a full checkpoint."
_STATE_KEY = re.compile(r"emapytree(?:\[(?P<submodule>.*)\])?(?::(?P<name>[\w.-]+))?")


def load(file: str | os.PathLike[str], weights_only: bool) -> dict[str, Any]:
    """A checkpoint for `averaged_weights`, whose errors name that function's own option."""
    with open(file, "rb") as opened:
        try:
            return dict(_unpickling.load(opened, Path(file), trusted=not weights_only))
        except ValueError as error:
            raise ValueError(str(error).replace("trusted=True (--trusted)", "weights_only=False")) from error.__cause__


def key_of_state(submodule: str, name: str | None) -> str:
    return "emapytree" + (f"[{submodule}]" if submodule else "") + (f":{name}" if name else "")


def saved_states(checkpoint: Mapping[str, Any]) -> list[tuple[str, str, dict[str, Any]]]:
    """The submodule, the name and the state of each average in a checkpoint."""
    callbacks = checkpoint.get("callbacks")
    if not isinstance(callbacks, Mapping):
        return []
    found = ((_STATE_KEY.fullmatch(str(key)), state) for key, state in callbacks.items())
    return [(key["submodule"] or "", key["name"] or "", state) for key, state in found if key and "ema" in state]
