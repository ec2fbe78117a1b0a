"""Where our callback keeps its averages in a Lightning checkpoint. It is here to be read without Lightning."""

import re
from collections.abc import Mapping
from typing import Any

MARK = "emapytree_step"  # In a weights-only checkpoint that holds the average.
_STATE_KEY = re.compile(r"emapytree(?:\[(?P<submodule>.*)\])?(?::(?P<name>[\w.-]+))?")


def key_of_state(submodule: str, name: str | None) -> str:
    return "emapytree" + (f"[{submodule}]" if submodule else "") + (f":{name}" if name else "")


def saved_states(checkpoint: Mapping[str, Any]) -> list[tuple[str, str, dict[str, Any]]]:
    """The submodule, the name and the state of each average in a checkpoint."""
    callbacks = checkpoint.get("callbacks")
    if not isinstance(callbacks, Mapping):
        return []
    found = ((_STATE_KEY.fullmatch(str(key)), state) for key, state in callbacks.items())
    return [(key["submodule"] or "", key["name"] or "", state) for key, state in found if key and "ema" in state]
