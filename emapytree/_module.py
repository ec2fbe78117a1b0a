"""`Average`: what `EMAPytree` and `PostHocEMA` share, which is being an `nn.Module` around an engine."""

import contextlib
import json
import os
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from . import _settings, _upgrade
from ._base import arguments, files
from ._base.errors import warn
from ._base.torch_private import IncompatibleKeys
from ._engine import Engine
from ._kernels import expected_name
from ._read import swap
from ._store import checkpoint, roles
from ._store.clock import COUNTERS
from ._store.supplied import SuppliedStore
from ._tree import leaves, sharding
from ._tree.walk import SkippedByWalk
from ._update.hooks import StepHook, innermost


class Average(nn.Module, SkippedByWalk):
    """Holds an `Engine` and no state of its own.

    The averages pass for buffers when this module is asked, but are not registered as such. Registered buffers
    would be cast by a parent's `.half()` and broadcast by DDP at every forward.
    """

    _metadata_keys: tuple[str, ...] = ("format_version", "settings", *COUNTERS)

    update_after_step = _settings.TimingSetting(lambda name, value: arguments.integer(name, value, 0))
    update_every = _settings.TimingSetting(lambda name, value: arguments.integer(name, value, 1))
    on_nonfinite = _settings.Setting(lambda name, value: arguments.choice(name, value, ("propagate", "skip", "raise")))
    step = _settings.Counter("The number of `update()` calls, as a 0-dim tensor.")
    initted = _settings.Counter("Whether the average has been updated, reset or loaded, as a 0-dim tensor.")
    rules, trainable_only, dtype, device = (_settings.Fixed() for _ in range(4))

    def __init__(self, engine: Engine, **settings: Any) -> None:
        super().__init__()
        self._engine = engine
        self._attached: weakref.WeakSet[StepHook] = weakref.WeakSet()  # The optimizers keep them alive.
        for setting, value in settings.items():
            setattr(self, setting, value)
        engine.store.start(engine.walk(engine.live))

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_attached"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_upgrade.average_state(state), _attached=weakref.WeakSet())

    @property
    def pytree(self) -> Any:
        """The live tree."""
        return self._engine.live

    @property
    def overlap(self) -> bool:
        """Whether updates run in the background."""
        return self._engine.runner.overlaps

    @overlap.setter
    def overlap(self, value: bool) -> None:
        self._engine.set_overlap(arguments.flag("overlap", value))

    def update(self, pytree: Any = None) -> None:
        raise NotImplementedError

    def attach(self, optimizer: Any) -> StepHook:
        """Update after each real step of the optimizer. Returns a handle with `remove()`.

        Attaching to the same optimizer again returns the same handle.
        """
        inner, engine = innermost(optimizer), self._engine
        for hook in self._attached:
            if hook.active and hook.optimizer is inner:
                return hook
        hook = StepHook(optimizer, self.update, lambda: engine.prepare_to_write("step the optimizer"))
        self._attached.add(hook)
        return hook

    def extra_repr(self) -> str:
        engine = self._engine
        slots = engine.store.slots
        counts = Counter(slot.rule for slot in slots) + Counter(share=len(engine.store.shared))
        leaves = ", ".join(f"{rule}: {count}" for rule, count in counts.items())
        held = sum(tensor.nbytes for slot in slots for tensor in slot.tensors)
        kernels = engine.plan.kernel_names() if engine.plan else None
        if kernels is None:
            kernels = {expected_name(slot.tensors[0], slot.spec.dtype) for slot in slots if slot.rule == "average"}
        kernel = "+".join(sorted(kernels)) or "none"
        return f"step={engine.read_back_counters().step}, leaves={{{leaves}}}, bytes={held:,}, kernel={kernel}"

    # Saving and loading.

    def _recorded_settings(self) -> dict[str, str]:
        """The options that a checkpoint records, so that a change can be reported."""
        return {
            "update_after_step": str(self.update_after_step),
            "update_every": str(self.update_every),
            "dtype": str(self._engine.store.dtype),
            "rules": str(self._engine.store.rules),
        }

    def _state(self) -> dict[str, Tensor]:
        engine = self._engine
        engine.adapt_if_allowed()
        with engine.reading() as store:
            settings = self._recorded_settings() | roles.settings_for(engine.role(), store)
            state = checkpoint.save(store, engine.clock, settings)
        state["settings"] = engine.hand_out_settings(state["settings"])
        return state

    def _checked(self, state: Mapping[str, Any]) -> checkpoint.Loaded:
        if not isinstance(state, Mapping):
            raise TypeError(f"state_dict must be what state_dict() returned, but is a {type(state).__name__}.")
        swap.refuse_inside(self._engine, "load")
        self._engine.adapt_if_allowed()
        with self._engine.reading() as store:
            if sharding.has_other_ranks():
                roles.check_state(state, self._engine.role(), store)
            return checkpoint.check(state, store, self._recorded_settings(), self._engine.timing())

    def _load(self, loaded: checkpoint.Loaded) -> None:
        if loaded.changed:
            warn(f"{'; '.join(loaded.changed.values())}. The settings given here are kept.")
        self._engine.rewrite("load", loaded.writes, loaded.clock)

    def check_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Raise what `load_state_dict` would, and load nothing."""
        self._checked(state_dict)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Load the whole state, or raise and change nothing, whatever `strict` and `assign` say."""
        self._load(self._checked(state_dict))
        return IncompatibleKeys([], [])

    def save(self, path: str | os.PathLike[str], *, write: bool | None = None) -> None:
        """Write the state to one safetensors file, which is either whole or absent.

        Shards are gathered: every rank must then call, and the first one writes, unless `write` says which do.
        Ranks that hold different weights, as pipeline stages do, each need a path of their own.
        """
        target, state = files.local_path(path), self._state()
        groups = sharding.process_groups(slot.spec.sharding for slot in self._engine.store.slots)
        writes = sharding.is_first_rank(groups) if write is None else arguments.flag("write", write)
        tensors = checkpoint.gathered(state, keep=writes)
        # DDP's averages differ until the first update.
        compares_with_other_ranks = sharding.has_other_ranks() and state["initted"]
        if compares_with_other_ranks and not writes:
            roles.pass_over_file(target, int(state["step"]))
        try:
            if writes:
                target.parent.mkdir(parents=True, exist_ok=True)
                if compares_with_other_ranks:
                    walk = self._engine.walk_if_possible()
                    roles.claim_file(target, int(state["step"]), tensors, walk, self._engine.store)
                tied = {path: slot.paths[0] for slot in self._engine.store.slots for path in slot.paths[1:]}
                files.write(target, tensors, {"tied": json.dumps(tied)} if tied else None)  # For `extract`.
        except Exception:
            sharding.any_rank(True, groups)
            raise
        if sharding.any_rank(False, groups):  # Also holds the others until the file is there.
            raise OSError(f"Another rank could not write {target}. See its error.")

    def load(self, path: str | os.PathLike[str]) -> None:
        """Load what `save` wrote, on any number of ranks."""
        self.load_state_dict(files.read(files.local_path(path)))

    # What a parent module, and torch's tools, call.

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        state = self._state()
        if destination and isinstance(self._engine.store, SuppliedStore):
            # The parent may have saved the supplied model too, and safetensors refuses tensors that share memory.
            saved = {leaves.identity(value) for value in destination.values() if isinstance(value, Tensor)}
            state = {key: value.clone() if leaves.identity(value) in saved else value for key, value in state.items()}
        destination.update({prefix + key: value for key, value in state.items()})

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
            index, path = checkpoint.parse(attribute)
            if slot := self._engine.store.by_path.get(path):
                self._engine.runner.wait()
                return slot.exported(index)
        elif attribute in self._metadata_keys:
            return self._state()[attribute]
        elif isinstance(setting := getattr(type(self), attribute, None), _settings.ScheduleField):
            return setting.__get__(self)  # Raises again, with its own message.
        return super().__getattr__(attribute)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Average":
        engine = self._engine
        with engine.rewriting(None) as store:
            # `fn` may cast as well as move, so it is tried on a sample and only the move is repeated.
            for device in {slot.tensors[0].device for slot in store.slots}:
                sample = fn(torch.empty(1, device=device))
                if sample.device != device:
                    store.move(sample.device)
                    break
                if sample.is_cpu and sample.is_shared():
                    for tensor in (tensor for slot in store.slots for tensor in slot.tensors):
                        tensor.share_memory_()
        if engine.has_view():
            with contextlib.suppress(TypeError, ValueError, RuntimeError):  # The next update says what is wrong.
                engine.current_plan(engine.live)  # Or the view would keep the memory that the model has left.
        return self
