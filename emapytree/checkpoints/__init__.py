"""Get the average out of anyone's checkpoint, and average any checkpoints. See docs/checkpoint-files.md."""

from ._average import average
from ._extract import extract

__all__ = ["average", "extract"]
