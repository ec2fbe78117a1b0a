"""Stand-ins for ema-pytorch's `EMA` and diffusers' `EMAModel`, for scripts that should change only an import.

Each has its original's arguments, members, numbers and checkpoints, and leaves the arithmetic to this library. The
manual's page on migration lists what differs. New code should use `EMAPytree` itself, which has more options.
"""

# Each stand-in keeps the tensors that its original shows, and counts its own steps. `_core.py` is the average that it
# builds on those tensors, and replaces when they change.
#
# - `_ema_pytorch.py` is `EMA`: the settings, the count of steps and the checkpoints. Start reading here.
#     - `_follower.py` builds its core, and keeps float32 digits behind a half-precision `ema_model`.
#     - `_pairing.py` decides which tensors of the two models the core is given, and under which rules.
# - `_diffusers.py` is `EMAModel`, which knows a list of parameters and no module.
#     - `_parameters.py` checks such lists, and recognises the values that were written into one.
#     - `_unplanned.py` makes the step that follows a move to another device, without a core.
#     - `_zero.py` gathers the parameters that DeepSpeed ZeRO-3 has partitioned.
# - `_tensors.py` finds a module's tensors by path, and has the plain arithmetic that both use outside an update.

from ._diffusers import EMAModel
from ._ema_pytorch import EMA

__all__ = ["EMA", "EMAModel"]
# A pickle names a class by its module, which must be one that stays.
EMA.__module__ = EMAModel.__module__ = __name__
