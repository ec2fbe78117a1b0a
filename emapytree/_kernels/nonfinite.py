"""The look at the live values that `on_nonfinite` asks for."""

from collections.abc import Sequence

import torch

from .._base import memory
from .pairs import Pair


def find(pairs: Sequence[Pair]) -> int | None:
    """The index of the first pair whose source has a NaN, or an infinity that its average lacks."""
    floats = [
        (i, pair.source) for i, pair in enumerate(pairs) if pair.source.is_floating_point() or pair.source.is_complex()
    ]
    with torch.inference_mode():
        # A sum is finite only if all its terms are, and is much cheaper than isfinite().
        sums = [(source if source.element_size() > 1 else source.float()).sum() for _, source in floats]
        suspects = [index for (index, _), total in zip(floats, sums) if not abs(total.item()) < torch.inf]
        return next((index for index in suspects if _is_poisoned(pairs[index])), None)


def _is_poisoned(pair: Pair) -> bool:
    for average, live in memory.pieces([pair.targets[0], pair.source], 2**20):
        live, average = (t if t.element_size() > 1 else t.float() for t in (live.to(average.device), average))
        if not (live.isfinite() | (live == average)).all():
            return True
    return False
