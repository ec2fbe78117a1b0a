"""`Average`: what `EMAPytree` and `PostHocEMA` share, which is being an `nn.Module` around an engine."""

import contextlib
import json
import os
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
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
from ._store.store import Store
from ._store.supplied import SuppliedStore
from ._tree import leaves, sharding
from ._tree.walk import SkippedByWalk
from ._update.hooks import StepHook, innermost


class Average(nn.Module, SkippedByWalk):
    """The base of `EMAPytree` and `PostHocEMA`: a module that holds an `Engine`, and no state of its own.

    It lets an average be part of a larger module, whose `state_dict()`, `load_state_dict()` and moves then reach it.
    The averages pass for buffers when this module is asked, but are not registered as such. Registered buffers
    would be cast by a parent's `.half()` and broadcast by DDP at every forward.

    Examples:
        >>> from emapytree import EMAPytree
        >>> model = torch.nn.Linear(2, 1)
        >>> parent = torch.nn.ModuleDict({"model": model, "ema": EMAPytree(model)})
        >>> parent.half().state_dict()["ema.average/weight"].dtype
        torch.float32

    Args:
        engine: The engine, whose store has yet to be started.
        **settings: Attributes to assign first. Each is checked as it would be in a later assignment.
    """

    # The keys of a state that are not averages.
    _metadata_keys: tuple[str, ...] = ("format_version", "settings", *COUNTERS)

    update_after_step = _settings.TimingSetting(lambda name, value: arguments.integer(name, value, 0))
    """The steps of the warm-up, during which updates copy. It can be assigned."""
    update_every = _settings.TimingSetting(lambda name, value: arguments.integer(name, value, 1))
    """One update in this many is applied, and the others are only counted. It can be assigned."""
    on_nonfinite = _settings.Setting(lambda name, value: arguments.choice(name, value, ("propagate", "skip", "raise")))
    """What an update does with a NaN or a new infinity: `"propagate"`, `"skip"` or `"raise"`. It can be assigned."""
    step = _settings.Counter("The number of `update()` calls, as a 0-dim tensor.")
    """The number of `update()` calls, as a 0-dim tensor. It can be assigned, or written in place."""
    initted = _settings.Counter("Whether the average has been updated, reset or loaded, as a 0-dim tensor.")
    """Whether the average has been updated, reset or loaded, as a 0-dim tensor. While it is false, an update copies."""

    # These arguments shaped the store, so assigning one later only gives a warning.
    rules = _settings.Fixed()
    trainable_only = _settings.Fixed()
    dtype = _settings.Fixed()
    device = _settings.Fixed()

    def __init__(self, engine: Engine, **settings: Any) -> None:
        super().__init__()
        self._engine = engine
        self._attached: weakref.WeakSet[StepHook] = weakref.WeakSet()  # Each optimizer keeps its hook alive.
        for setting, value in settings.items():
            setattr(self, setting, value)
        engine.store.start(engine.walk(engine.live))

    def __getstate__(self) -> dict[str, Any]:
        state = self.__dict__.copy()
        state.pop("_attached", None)  # A copy is attached to no optimizer.
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(_upgrade.average_state(state))
        self._attached = weakref.WeakSet()

    @property
    def pytree(self) -> Any:
        """The live tree: the very model or container that the next update will read."""
        return self._engine.live

    @property
    def overlap(self) -> bool:
        """Whether updates run in the background while training goes on. It can be assigned."""
        return self._engine.runner.overlaps

    @overlap.setter
    def overlap(self, value: bool) -> None:
        self._engine.set_overlap(arguments.flag("overlap", value))

    def update(self, pytree: Any = None) -> None:
        """Count a step, and move the average toward the live tree if the step is due. Each subclass has its own.

        Args:
            pytree: A tree that becomes the live one.
        """
        raise NotImplementedError

    def attach(self, optimizer: Any) -> StepHook:
        """Update after each real step of an optimizer, so that the loop needs no call of `update()`.

        Steps that `GradScaler` skips and those of gradient accumulation do not count. Attach after
        `accelerator.prepare()` or `deepspeed.initialize()`.

        Examples:
            >>> from emapytree import EMAPytree
            >>> model = torch.nn.Linear(4, 1)
            >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            >>> ema = EMAPytree(model, schedule="auto")
            >>> handle = ema.attach(optimizer)
            >>> model(torch.randn(8, 4)).sum().backward()
            >>> optimizer.step()
            >>> int(ema.step)
            1
            >>> handle.remove()

        Args:
            optimizer: An optimizer, a wrapper of one such as Accelerate's, or a DeepSpeed engine.

        Returns:
            A handle, whose `remove()` ends the updates. Attaching to the same optimizer again returns the same one.
        """
        inner = innermost(optimizer)
        engine = self._engine
        for hook in self._attached:
            if hook.active and hook.optimizer is inner:
                return hook
        hook = StepHook(optimizer, self.update, lambda: engine.prepare_to_write("step the optimizer"))
        self._attached.add(hook)
        return hook

    def extra_repr(self) -> str:
        """Describe the average for `print(ema)`, which shows at a glance what is averaged and at what cost.

        Returns:
            The step, the number of leaves under each rule, the bytes that are stored, and the kernels.
        """
        store = self._engine.store
        counts = Counter(slot.rule for slot in store.slots) + Counter(share=len(store.shared))
        rules = ", ".join(f"{rule}: {count}" for rule, count in counts.items())
        held = sum(tensor.nbytes for slot in store.slots for tensor in slot.tensors)
        kernels = "+".join(sorted(self._kernel_names())) or "none"
        step = self._engine.read_back_counters().step
        return f"step={step}, leaves={{{rules}}}, bytes={held:,}, kernel={kernels}"

    def _kernel_names(self) -> Collection[str]:
        """The kernels that updates use, or if none has been chosen yet, those that they are expected to use."""
        plan = self._engine.plan
        chosen = plan.kernel_names() if plan else None
        if chosen is not None:
            return chosen
        averaged = [slot for slot in self._engine.store.slots if slot.rule == "average"]
        return {expected_name(slot.tensors[0], slot.spec.dtype) for slot in averaged}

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
        """What `state_dict()` holds, with no prefix and before any of torch's hooks have run."""
        engine = self._engine
        engine.adapt_if_allowed()
        with engine.reading() as store:
            settings = self._recorded_settings() | roles.settings_for(engine.role(), store)
            state = checkpoint.save(store, engine.clock, settings)
        state["settings"] = engine.hand_out_settings(state["settings"])
        return state

    def _checked(self, state: Mapping[str, Any]) -> checkpoint.Loaded:
        """Make sure that a state fits, and give what `_load` needs to load it."""
        if not isinstance(state, Mapping):
            raise TypeError(f"state_dict must be what state_dict() returned, but is a {type(state).__name__}.")
        swap.refuse_inside(self._engine, "load")
        self._engine.adapt_if_allowed()
        with self._engine.reading() as store:
            if sharding.has_other_ranks():
                roles.check_state(state, self._engine.role(), store)
            return checkpoint.check(state, store, self._recorded_settings(), self._engine.timing())

    def _load(self, loaded: checkpoint.Loaded) -> None:
        """Write a checked state into the store and the clock."""
        if loaded.changed:
            warn(f"{'; '.join(loaded.changed.values())}. The settings given here are kept.")
        self._engine.rewrite("load", loaded.writes, loaded.clock)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Give what a checkpoint needs to resume the average exactly. Save it beside the model's and the optimizer's.

        It holds nothing of the live model, and its keys are not the model's. For weights that a model can load, use
        `weights()`. As with any module, the tensors may be the average's own memory, which later updates change.

        Examples:
            >>> from emapytree import EMAPytree
            >>> state = EMAPytree(torch.nn.Linear(4, 1)).state_dict()
            >>> sorted(key for key in state if key.startswith("average/"))
            ['average/bias', 'average/weight']

        Args:
            *args: As for `torch.nn.Module.state_dict`.
            **kwargs: As for `torch.nn.Module.state_dict`, such as `prefix`.

        Returns:
            A flat dict of tensors. Each stored leaf is under `average/<path>`, with slashes for the path's dots. The
                other keys are `format_version`, `settings`, and counters such as `step` and `initted`. Of a sharded
                model it has this rank's shards.
        """
        # This method is here for its docstring. torch's own calls `_save_to_state_dict`, which does the work.
        return super().state_dict(*args, **kwargs)

    def check_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Raise what `load_state_dict` would, and load nothing. Use it to load several things all or not at all.

        Args:
            state_dict: What `state_dict()` returned.
        """
        self._checked(state_dict)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Resume from a state: load all of it, or raise and change nothing.

        The settings of this average are kept, with a warning where the state was saved under others.

        Args:
            state_dict: What `state_dict()` returned, in this release or an earlier one.
            strict: Accepted and ignored. A part of an average is never loaded.
            assign: Accepted and ignored. The values are always copied.

        Returns:
            torch's pair of missing and unexpected keys, both empty.

        Raises:
            ValueError: The state does not fit this average, or is another rank's.
        """
        self._load(self._checked(state_dict))
        return IncompatibleKeys([], [])

    def save(self, path: str | os.PathLike[str], *, write: bool | None = None) -> None:
        """Write the state to one safetensors file, which is either whole or absent.

        Shards are gathered, so under sharding every rank must call. Under DDP, rank 0 may call alone. Ranks that hold
        different weights, as pipeline stages do, each need a path of their own.

        Examples:
            >>> import tempfile
            >>> from emapytree import EMAPytree
            >>> model = torch.nn.Linear(4, 1)
            >>> ema = EMAPytree(model, schedule="auto")
            >>> ema.update()
            >>> resumed = EMAPytree(model, schedule="auto")
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     ema.save(f"{folder}/ema.safetensors")
            ...     resumed.load(f"{folder}/ema.safetensors")
            >>> int(resumed.step)
            1

        Args:
            path: A local file. Its folder is made if need be, and an existing file is replaced.
            write: Whether this rank writes. By default the first of the ranks that share the shards does, and without
                shards every rank that calls.

        Raises:
            ValueError: Another rank saves different weights to this path.
            OSError: This rank, or one that it shares shards with, could not write the file.
        """
        target = files.local_path(path)
        state = self._state()
        groups = sharding.process_groups(slot.spec.sharding for slot in self._engine.store.slots)
        if write is None:
            write = sharding.is_first_rank(groups)
        writes = arguments.flag("write", write)
        tensors = checkpoint.gathered(state, keep=writes)

        # An average that was built before DDP made the ranks' weights equal differs until its first update.
        compares_with_other_ranks = sharding.has_other_ranks() and state["initted"]
        if compares_with_other_ranks and not writes:
            roles.pass_over_file(target, int(state["step"]))
        try:
            if writes:
                target.parent.mkdir(parents=True, exist_ok=True)
                if compares_with_other_ranks:
                    walk = self._engine.walk_if_possible()
                    roles.claim_file(target, int(state["step"]), tensors, walk, self._engine.store)
                files.write(target, tensors, self._file_metadata())
        except Exception:
            sharding.any_rank(True, groups)  # The other ranks are waiting below to hear how the write went.
            raise
        if sharding.any_rank(False, groups):  # This also holds every rank back until the file is there.
            raise OSError(f"Another rank could not write {target}. See its error.")

    def _file_metadata(self) -> dict[str, str] | None:
        """A tied leaf is saved once. This has its other paths, which `checkpoints.extract` needs to restore them."""
        tied = {}
        for slot in self._engine.store.slots:
            for path in slot.paths[1:]:
                tied[path] = slot.paths[0]
        if not tied:
            return None
        return {"tied": json.dumps(tied)}

    def load(self, path: str | os.PathLike[str]) -> None:
        """Resume from a file that `save` wrote, on any number of ranks. Each rank calls, and takes its own shards.

        Args:
            path: A local file.

        Raises:
            ValueError: The file does not fit this average, or is another pipeline stage's. Nothing is changed.
        """
        self.load_state_dict(files.read(files.local_path(path)))

    # What a parent module, and torch's tools, call.

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Add the state to what `state_dict()` is collecting, here or in a parent."""
        state = self._state()
        if destination and isinstance(self._engine.store, SuppliedStore):
            # The parent may have saved the supplied model too, and safetensors refuses tensors that share memory.
            saved = {leaves.identity(value) for value in destination.values() if isinstance(value, Tensor)}
            for key, value in state.items():
                if leaves.identity(value) in saved:
                    state[key] = value.clone()
        for key, value in state.items():
            destination[prefix + key] = value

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
        """Load this module's part of a parent's state. torch collects the errors, and raises them together."""
        own = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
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
        """List the state as if it were buffers, for tools that look a state's keys up among a module's tensors.

        Args:
            prefix: Is put before each key, with a dot.
            recurse: Accepted and ignored, since an average has no submodules.
            remove_duplicate: Accepted and ignored, since a tied leaf is stored once.

        Returns:
            Each key of `state_dict()` with its tensor.
        """
        if prefix:
            prefix += "."
        return ((prefix + key, value) for key, value in self._state().items())

    def __getattr__(self, attribute: str) -> Any:
        # torch.distributed.checkpoint resolves each key of a state dict as an attribute.
        if attribute.startswith("average") and "/" in attribute:
            index, path = checkpoint.parse(attribute)
            slot = self._engine.store.by_path.get(path)
            if slot is not None:
                self._engine.runner.wait()
                return slot.exported(index)
        elif attribute in self._metadata_keys:
            return self._state()[attribute]

        # Python also comes here after a descriptor has raised AttributeError, and drops that error. Asking the
        # descriptor again brings back its message, which says more than torch's.
        setting = getattr(type(self), attribute, None)
        if isinstance(setting, _settings.ScheduleField):
            return setting.__get__(self)
        return super().__getattr__(attribute)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Average":
        """Every move and cast comes through here. The average follows a move and `share_memory()`, but no cast."""
        engine = self._engine
        with engine.rewriting(None) as store:
            _repeat_move(fn, store)
        if engine.has_view():
            # Planning now makes the view let go of the memory that the model has left. If the tree no longer fits,
            # the next update says why.
            with contextlib.suppress(TypeError, ValueError, RuntimeError):
                engine.current_plan(engine.live)
        return self


def _repeat_move(convert: Callable[[Tensor], Tensor], store: Store) -> None:
    """Put the store where `convert` puts tensors. It may also cast, so it is only tried on a sample."""
    for device in {slot.tensors[0].device for slot in store.slots}:
        sample = convert(torch.empty(1, device=device))
        if sample.device != device:
            store.move(sample.device)
            return
        if sample.is_cpu and sample.is_shared():
            for slot in store.slots:
                for tensor in slot.tensors:
                    tensor.share_memory_()
