"""Choose the averaging length after training.

`PostHocEMA` tracks a few power-function averages during the run, and saves them often. Any other average is then close
to a weighted sum of those snapshots: `synthesize` builds one, and `sweep` scores several.

From Karras et al. 2024, [Analyzing and Improving the Training Dynamics of Diffusion
Models](https://arxiv.org/abs/2312.02696), section 3 and appendix C.
"""

# How the files fit together:
#
# - `_tracker.py` runs during training and writes snapshots. `_synthesis.py` reads them afterwards. Start with those.
# - `_snapshots.py` is the format of one file, and `_history.py` finds the files in a folder that belong to one run.
# - `_profiles.py` works out how much of each saved average to take, and `_mixing.py` adds up their tensors.

from ._synthesis import sweep, synthesize
from ._tracker import PostHocEMA

__all__ = ["PostHocEMA", "sweep", "synthesize"]
# A pickle names a class by its module, which must be one that stays.
PostHocEMA.__module__ = __name__
