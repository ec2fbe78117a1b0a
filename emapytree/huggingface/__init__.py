"""An average for `transformers.Trainer`."""

# Start with `_callback`. `_comparing` runs the further passes of `compare=True`, and `_checkpoint` has the files.
from .. import integration

integration.require("transformers", "huggingface")
from ._callback import EMACallback  # noqa: E402

__all__ = ["EMACallback"]
# A pickle names a class by its module, which must be one that stays.
EMACallback.__module__ = __name__
