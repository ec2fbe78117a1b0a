"""An average for Lightning's `Trainer`, from `lightning.pytorch` or `pytorch_lightning`."""

from ._callback import EMACallback
from ._checkpoint import averaged_weights

__all__ = ["EMACallback", "averaged_weights"]
