"""An average for Lightning's `Trainer`, from `lightning.pytorch` or `pytorch_lightning`."""

# Start with `_callback`. `_comparing` and `_scratch` run the further passes of `compare=True`, `_restoring` loads a
# checkpoint, `_versions` knows older Lightning, and `_checkpoint` reads an average without a Trainer.
from ._callback import EMACallback
from ._checkpoint import averaged_weights

__all__ = ["EMACallback", "averaged_weights"]
# A pickle names a class by its module, which must be one that stays.
EMACallback.__module__ = __name__
