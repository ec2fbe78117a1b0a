"""`Pass`: one update of all the pairs, whatever their devices and dtypes."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Literal

from torch import Tensor

from .._base import torch_private
from . import choice, nonfinite
from .flag import Flag
from .mirrors import Mirrors
from .pairs import NO_SOURCE, Kernel, Pair, Step, has_flat_mirror, pick, run_remaining

# What an update does to the averaged pairs. It holds them if all rates are 0, and copies them if all are 1.
_Action = Literal["hold", "lerp", "copy"]


class Pass:
    """Pairs and their kernels, which are chosen when first needed, and again when the action changes.

    The kernels keep raw pointers, so the caller must have checked, just before each use, that the pairs' memory is
    where it was.

    Args:
        pairs: Each is known by its *place*, which is its index here.
        skips: Whether live values that are not finite are left out, as `Kernel` lays down.

    Attributes:
        sources: One for each pair, at its place. `rebind` exchanges them.
    """

    def __init__(self, pairs: Sequence[Pair], skips: bool) -> None:
        self.sources = [pair.source for pair in pairs]
        # The pairs are kept without their sources, so that `rebind` has one list to replace.
        self._unbound_pairs = [pair._replace(source=NO_SOURCE, place=place) for place, pair in enumerate(pairs)]
        devices = {pair.targets[0].device for pair in pairs}
        self._flags = {device: Flag(device) for device in devices if skips}
        self._sends = [flag.send for flag in self._flags.values() if flag.word.is_cuda]

        self._action: _Action | None = None  # What the following were chosen for.
        self._kernels: list[Kernel] = []
        self._mirrors = Mirrors([])  # Those that no kernel keeps current as it goes.
        self._is_one_fused_kernel = False

    @property
    def pairs(self) -> list[Pair]:
        """The pairs, with the current sources."""
        return list(map(Pair.with_source, self._unbound_pairs, self.sources))

    def run(self, rates: Sequence[float], seed: int, done: list[object] | None = None, exposed: bool = False) -> None:
        """Move the averages toward their sources, and copy the pairs that are not averaged.

        Args:
            rates: Each pair's nth target moves by `rates[n]` of the way. If all are 1, the update is a true copy.
            seed: Selects the noise for stochastic rounding.
            done: An empty list, in which the pass notes its progress. After an interrupt, a call with the same list
                makes the rest of the update, and nothing twice.
            exposed: Whether others may have written the averages since the last update, and so have made them infinite.
        """
        if done is None:
            done = []
        action: _Action = "copy" if rates.count(1) == len(rates) else "lerp" if any(rates) else "hold"
        if action != self._action:
            self._choose(action)
        if self._is_one_fused_kernel:  # The way below would add a sixth to a small model's update.
            run_remaining(self._kernels[0].steps(rates, seed, exposed), done)
            return
        with torch_private.inference_mode(True), torch_private.without_autocast():
            run_remaining(self._steps(rates, seed, exposed), done)

    def _steps(self, rates: Sequence[float], seed: int, exposed: bool) -> Iterator[Step]:
        if self._mirrors.groups:
            yield self._mirrors.copy_edits
        for kernel in self._kernels:
            yield from kernel.steps(rates, seed, exposed)
        if self._mirrors.groups:
            yield self._mirrors.write
        yield from self._sends

    def _choose(self, action: _Action) -> None:
        self._action = None  # An interrupt must not leave kernels under the name of another action.
        self._kernels = []  # Their buffers go before the new ones come.
        pairs = self.pairs
        moved = [pair for pair in pairs if pair.source.numel() and not (pair.averaged and action == "hold")]
        with torch_private.inference_mode(True):
            self._kernels = choice.choose(moved, self._flags, copies=action == "copy")

        fused = {place for kernel in self._kernels if kernel.is_fused for place in kernel.places}
        left = (pair for pair in pairs if not (pair.place in fused and has_flat_mirror(pair)))
        self._mirrors = Mirrors((pair.targets[0], pair.mirror) for pair in left if pair.mirror is not None)
        has_other_steps = len(self._kernels) > 1 or self._mirrors.groups or self._sends
        self._is_one_fused_kernel = bool(fused) and not has_other_steps
        self._action = action

    def rebind(self, sources: Sequence[Tensor]) -> None:
        """Read from these tensors from now on, one for each pair, and let go of the old ones.

        Each must have the shape, strides, dtype and device of the source that it replaces. After an empty list, the
        pass is not used until it has others.
        """
        action = self._action
        self._action = None  # An interrupt must leave no kernel in use that has old addresses.
        self.sources = list(sources)
        if all(kernel.rebind(pick(self.sources, kernel.places) if sources else []) for kernel in self._kernels):
            self._action = action
        else:
            self._kernels = []

    def take_skipped(self, wait: bool) -> int | None:
        """The place of a pair of which an element was left out since the last call, or None.

        Args:
            wait: Whether to wait for the devices, whose current streams must come after the last update. Without it,
                what a device has left out is told some updates late.
        """
        found = None
        for flag in self._flags.values():
            if (place := flag.take(wait)) is not None:
                found = place
        return found

    def find_nonfinite(self) -> int | None:
        """The place of the first pair whose source has a NaN, or an infinity that its average lacks."""
        # Numba's kernel can scan its sources in one go, where torch takes an operation for each.
        scanners: list[Any] = [kernel for kernel in self._kernels if hasattr(kernel, "sources_are_finite")]
        scans_all = self._action and sum(len(kernel.places) for kernel in scanners) == self._search.count
        if scans_all and all(kernel.sources_are_finite() for kernel in scanners):
            return None
        return self._search.find(self.sources)

    @cached_property
    def _search(self) -> nonfinite.Search:
        return nonfinite.Search(self.pairs)

    def names(self) -> set[str]:
        """The names of the kernels that averaged in the last update."""
        return {kernel.name for kernel in self._kernels if kernel.name}
