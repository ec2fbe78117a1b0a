"""Where our callback keeps its averages in a Lightning checkpoint. It is here to be read without Lightning."""

import re
from collections.abc import Mapping
from typing import Any

from .._store import lag
from .._store.checkpoint import recorded_settings
from .._update.notices import Notices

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


def warn_if_lagging(saved: Mapping[str, Any]) -> None:
    """Give the warning of lag for an average's `state_dict`, unless its schedule was a user's own."""
    with recorded_settings(saved) as settings:
        timing = lag.saved_timing(settings)
    if timing is not None:
        steps = int(saved["step"])
        Notices().if_lagging(timing, steps, lag.saved_mean_step(settings, steps, timing))
