"""Choose the averaging length after training (Karras et al. 2024, arXiv 2312.02696)."""

from ._synthesis import sweep, synthesize
from ._tracker import PostHocEMA

__all__ = ["PostHocEMA", "sweep", "synthesize"]
