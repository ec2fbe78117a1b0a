"""Tell an optimizer's state from weights by what it holds, whatever its entry is called."""

import re
from collections.abc import Mapping
from typing import Any

_MOMENT = r"(?:(?:max_)?exp_avg\w*|exp_inf|momentum_buffer|square_avg|acc_delta|grad_avg)"
# Each pattern captures the prefix under which a flattened state has an optimizer's tensors.
_GROUPS = re.compile(r"(.*\.|)param_groups\b")
_STATE = re.compile(rf"((?:.*\.)?state\.|optim\w*\.)(?:.*\.)?{_MOMENT}(?:\.|$)")
_HINT = re.compile(rf"param_groups|{_MOMENT}")


def without_optimizers(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Without the entries of optimizers, be they nested or under flat keys such as optimizer.state.exp_avg.bias."""
    prefixes = set()
    for key in filter(_HINT.search, state):
        if groups := _GROUPS.match(key):
            prefixes |= {f"{groups[1]}state.", f"{groups[0]}."}
        elif moment := _STATE.match(key):
            prefixes.add(moment[1])
        elif re.fullmatch(_MOMENT, key):
            prefixes.add(f"{key}.")
    dropped = tuple(prefixes)
    return {key: value for key, value in state.items() if not f"{key}.".startswith(dropped)} if dropped else state
