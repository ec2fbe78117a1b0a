"""Stand-ins for ema-pytorch's `EMA` and diffusers' `EMAModel`. docs/migration.md lists what differs."""

from ._diffusers import EMAModel
from ._ema_pytorch import EMA

__all__ = ["EMA", "EMAModel"]
