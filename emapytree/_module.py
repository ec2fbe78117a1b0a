"""How an average behaves as an `nn.Module`: in state dicts, under `.to()`, and inside a parent."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys

from . import _checkpoint, _export, _swap
from ._clock import COUNTERS, Clock
from ._errors import warn
from ._store import Store
from ._tree import Untracked


class StoreModule(nn.Module, Untracked):
    """The state passes for buffers when this module is asked, but is not registered as such.

    Registered buffers would be cast by a parent's `.half()` and broadcast by DDP at every forward.
    """

    _metadata_keys: tuple[str, ...] = ("format_version", "settings", *COUNTERS)

    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store
        self._clock = Clock()

    def _settle(self) -> None:
        """Finish whatever is about to change the store."""
        raise NotImplementedError

    def _rewritten(self) -> None:
        """Called after the store was loaded or moved."""
        raise NotImplementedError

    def _settings(self) -> dict[str, str]:
        """The options that a checkpoint records, so that a change can be reported."""
        raise NotImplementedError

    def _state(self) -> dict[str, Tensor]:
        self._settle()
        self._store.refresh()
        self._clock.collect()
        return _checkpoint.save(self._store, self._clock, self._settings())

    def _check_state(self, state: Mapping[str, Any], fixed: str = "") -> _checkpoint.Loaded:
        """Changed settings draw a warning, except the `fixed` one, which is refused."""
        if not isinstance(state, Mapping):
            raise TypeError(f"state_dict must be what state_dict() returned, but is a {type(state).__name__}.")
        self._before_load()
        loaded = _checkpoint.check(state, self._store, self._settings())
        if fixed in loaded.changed:
            raise ValueError(f"{loaded.changed[fixed]}. Resume with the same {fixed}.")
        if loaded.changed:
            warn(f"{'; '.join(loaded.changed.values())}. The settings given here are kept.")
        return loaded

    def _before_load(self) -> None:
        _swap.refuse_if_swapped(self, "load")
        self._settle()
        self._store.refresh()

    def _load(self, loaded: _checkpoint.Loaded) -> None:
        with torch.inference_mode():
            for tensor, value in loaded.writes:
                tensor.copy_(value)
        self._clock = loaded.clock
        self._rewritten()

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> _IncompatibleKeys:
        """Load the whole state, or raise and change nothing, whatever `strict` and `assign` say."""
        self._load(self._check_state(state_dict))
        return _IncompatibleKeys([], [])

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: value for key, value in self._state().items()})

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own = {key[len(prefix) :]: value for key, value in state_dict.items() if key.startswith(prefix)}
        if not own:
            missing_keys += [prefix + key for key in self._state()]
            return
        try:
            self.load_state_dict(own)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"In {prefix[:-1]!r}: {error}")

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return ((f"{prefix}.{key}" if prefix else key, value) for key, value in self._state().items())

    def __getattr__(self, attribute: str) -> Any:
        # torch.distributed.checkpoint resolves each key of a state dict as an attribute.
        if attribute.startswith("average") and "/" in attribute:
            index, path = _checkpoint.parse(attribute)
            if slot := self._store.by_path().get(path):
                self._settle()
                return _export.exported(slot, slot.tensors[index])
        elif attribute in self._metadata_keys:
            return self._state()[attribute]
        return super().__getattr__(attribute)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "StoreModule":
        self._settle()
        self._store.refresh()
        # `fn` may cast as well as move, so it is tried on a sample and only the move is repeated.
        for device in {slot.tensors[0].device for slot in self._store.slots}:
            sample = fn(torch.empty(1, device=device))
            if sample.device != device:
                self._store.move(sample.device)
                break
            if sample.is_cpu and sample.is_shared():
                for tensor in (tensor for slot in self._store.slots for tensor in slot.tensors):
                    tensor.share_memory_()
        self._rewritten()
        return self
