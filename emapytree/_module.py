"""`AverageModule`: an average as an `nn.Module`, which is saved, loaded, pickled, moved and attached."""

import copy
import json
import os
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from . import _upgrade
from ._average import Average
from ._base import arguments, files
from ._base.errors import warn
from ._base.torch_private import IncompatibleKeys
from ._kernels import expected_name
from ._read import clone, swap
from ._read.supplied import SuppliedView
from ._store import checkpoint, roles
from ._store.clock import COUNTERS, Counts
from ._store.store import Slot, Store
from ._tree import leaves, sharding
from ._tree.walk import SkippedByWalk
from ._update import stillness
from ._update.hooks import StepHook, innermost

_NEW_AVERAGE = "Pass it to a new average, and move the values over with load_weights()."
# What `_start` sets, and so what a pickle has in another form or not at all.
_UNPICKLED = ("_store", "_clock", "_view", "_plan", "_stillness", "_notices", "_before_tracing", "_attached")


class AverageModule(Average, nn.Module, SkippedByWalk):
    """The public members that `EMAPytree` and `PostHocEMA` have in common.

    It lets an average be part of a larger module, whose `state_dict()`, `load_state_dict()` and moves then reach it.
    The averages pass for buffers when this module is asked, but are not registered as such. Registered buffers
    would be cast by a parent's `.half()` and broadcast by DDP at every forward.

    Examples:
        >>> from emapytree import EMAPytree
        >>> model = torch.nn.Linear(2, 1)
        >>> parent = torch.nn.ModuleDict({"model": model, "ema": EMAPytree(model)})
        >>> parent.half().state_dict()["ema.average/weight"].dtype
        torch.float32
    """

    # The keys of a state that are not averages.
    _metadata_keys: tuple[str, ...] = ("format_version", "settings", *COUNTERS)
    # The names that look like settings but cannot be assigned, each with what to do instead.
    _fixed: Mapping[str, str] = {
        **dict.fromkeys(["rules", "trainable_only", "dtype"], _NEW_AVERAGE),
        "device": "Pass it to a new average. One that was built without it follows ema.to(device).",
        **dict.fromkeys(["pytree", "model", "online_model"], "Call update(tree)."),
    }

    def _start(self, *state: Any) -> None:
        super()._start(*state)
        self._attached: list[weakref.ref[StepHook]] = []  # Each optimizer keeps its hook alive.

    def __setattr__(self, attribute: str, value: Any) -> None:
        if attribute in self._fixed:
            raise AttributeError(f"{attribute} cannot be assigned. {self._fixed[attribute]}")
        super().__setattr__(attribute, value)

    @property
    def pytree(self) -> Any:
        """The live tree: the very model or container that the next update will read."""
        return self._live

    @property
    def step(self) -> Tensor:
        """The number of `update()` calls, as a 0-dim tensor that moves on with them. It can be assigned."""
        return self._clock.tensor("step")

    @step.setter
    def step(self, value: int | Tensor) -> None:
        step = arguments.integer("step", int(value), 0)
        counts = self._counts()
        self._clock.set(counts if step == counts.step else counts.at_step(step, self._timing()))

    @property
    def initted(self) -> Tensor:
        """Whether the average has been updated, reset or loaded, as a 0-dim tensor. If not, an update copies."""
        return self._clock.tensor("initted")

    @initted.setter
    def initted(self, value: bool | Tensor) -> None:
        self.initted.fill_(bool(value))

    # Updating after each step of an optimizer.

    def _active_hooks(self) -> list[StepHook]:
        hooks = (reference() for reference in self._attached)
        return [hook for hook in hooks if hook and hook.active and hook.optimizer is not None]

    def _refuse_if_attached(self) -> None:
        if self._active_hooks():
            raise RuntimeError(
                "The average is attached to an optimizer, which updates it at each step, so update() would count the "
                "step twice. Remove this call, or first call remove() on the handle that attach() returned."
            )

    def _after_step(self) -> None:
        self._update()

    def attach(self, optimizer: Any) -> StepHook:
        """Update after each real step of an optimizer, in place of the loop's call of `update()`.

        Steps that `GradScaler` skips and those of gradient accumulation do not count. Attach after
        `accelerator.prepare()` or `deepspeed.initialize()`. The updates end when the average is dropped. With several
        optimizers, the steps of each count. Under a `GradScaler`, a fused optimizer makes it wait for the device.

        Examples:
            >>> from emapytree import EMAPytree
            >>> model = torch.nn.Linear(4, 1)
            >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            >>> ema = EMAPytree(model)
            >>> handle = ema.attach(optimizer)
            >>> model(torch.randn(8, 4)).sum().backward()
            >>> optimizer.step()
            >>> int(ema.step)
            1
            >>> handle.remove()

        Args:
            optimizer: An optimizer, a wrapper of one such as Accelerate's or a Lookahead, or a DeepSpeed engine.

        Returns:
            A handle, whose `remove()` ends the updates. Attaching to the same optimizer again returns the same one.
        """
        inner = innermost(optimizer)
        for hook in self._active_hooks():
            if hook.optimizer is inner:
                return hook
        stillness.warn_if_unrelated(inner, self._read()[0])
        reference = weakref.ref(self)  # The optimizer holds the hook, which must not keep the average alive.

        def before() -> None:
            if (average := reference()) is not None:
                average._refuse_to_write("step the optimizer")

        def after() -> None:
            if (average := reference()) is not None:
                average._after_step()

        hook = StepHook(optimizer, after, before)
        self._attached = list(map(weakref.ref, [*self._active_hooks(), hook]))
        return hook

    def extra_repr(self) -> str:
        """Describe the average for `print(ema)`, which shows at a glance what is averaged and at what cost.

        Returns:
            The step, the number of leaves under each rule, the bytes that are stored, and the kernels.
        """
        store = self._store
        counts = Counter(slot.rule for slot in store.slots) + Counter(share=len(store.shared))
        rules = ", ".join(f"{rule}: {count}" for rule, count in counts.items())
        held = sum(tensor.nbytes for slot in store.slots for tensor in slot.tensors)
        kernels = "+".join(sorted(self._kernel_names())) or "none"
        return f"step={int(self.step)}, leaves={{{rules}}}, bytes={held:,}, kernel={kernels}"

    def _kernel_names(self) -> Collection[str]:
        """The kernels that updates use, or if none has been chosen yet, those that they are expected to use."""
        if self._plan and (chosen := self._plan.kernel_names()):
            return chosen
        averaged = [slot for slot in self._store.slots if slot.rule == "average"]
        return {expected_name(slot.tensors[0], slot.spec.dtype) for slot in averaged}

    # Saving and loading.

    def _recorded_settings(self) -> dict[str, str]:
        """The options that a checkpoint records, so that a change can be reported."""
        return {
            "update_after_step": str(self.update_after_step),
            "update_every": str(self.update_every),
            "dtype": str(self._store.dtype),
            "rules": str(self._store.rules),
        }

    def _state(self) -> dict[str, Tensor]:
        """What `state_dict()` holds, with no prefix and before any of torch's hooks have run."""
        self._take_in()
        if self.on_change == "adapt":  # What is saved has the shapes that the model has now.
            self._read()
        if self._plan is not None:
            self._plan.note_exposure()
        settings = self._recorded_settings() | roles.settings_for(self._role(), self._store)
        return checkpoint.save(self._store, self._clock, self._counts(), settings)

    def _checked(self, state: Mapping[str, Any]) -> checkpoint.Loaded:
        """Make sure that a state fits, and give what `_load` needs to load it."""
        if not isinstance(state, Mapping):
            raise TypeError(f"state_dict must be what state_dict() returned, but is a {type(state).__name__}.")
        self._refuse_to_write("load")
        walk, store = self._read()
        if sharding.has_other_ranks():
            roles.check_state(state, self._role(), store)
        if store.trainable_only:  # Whatever is frozen now, the leaves to average are those that the state has.
            saved = checkpoint.paths_in(state)
            if thawed := saved & store.frozen & store.shared:
                store = self._fitted(walk, thaw=thawed)
            unsaved = [slot for slot in store.slots if saved.isdisjoint(slot.paths)]
            if refrozen := store.thawed.intersection(path for slot in unsaved for path in slot.paths):
                store = store.refrozen(refrozen)
        return checkpoint.check(state, store, self._recorded_settings(), self._timing())

    def _load(self, loaded: checkpoint.Loaded) -> None:
        """Write a checked state into the store and the clock."""
        if loaded.changed:
            warn(f"{'; '.join(loaded.changed.values())}. The settings given here are kept.")
        self._overwrite(loaded.store, loaded.writes, loaded.counts)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Give what a checkpoint needs to resume the average exactly. Save it beside the model's and the optimizer's.

        It holds nothing of the live model, and its keys are not the model's. For weights that a model can load, use
        `weights()`. As with any module, the tensors are the average's own memory, counters included, so clone them
        to keep this moment.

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

        Raises:
            RuntimeError: It is called inside `swapped()`, where a checkpoint of the model would lack the raw weights.
        """
        self._refuse_checkpoint_in_swap()
        return super().state_dict(*args, **kwargs)

    def _refuse_checkpoint_in_swap(self) -> None:
        if swap.OPEN:
            swap.refuse_checkpoint_inside(self._read()[0])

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
            >>> ema = EMAPytree(model)
            >>> ema.update()
            >>> resumed = EMAPytree(model)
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
        groups = sharding.process_groups(slot.spec.sharding for slot in self._store.slots)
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
                    roles.claim_file(target, int(state["step"]), tensors, *self._read())
                files.write(target, tensors, self._file_metadata())
        except Exception:
            sharding.any_rank(True, groups)  # The other ranks are waiting below to hear how the write went.
            raise
        if sharding.any_rank(False, groups):  # This also holds every rank back until the file is there.
            raise OSError(f"Another rank could not write {target}. See its error.")

    def _file_metadata(self) -> dict[str, str] | None:
        """A tied leaf is saved once. This has its other paths, which `checkpoints.extract` needs to restore them."""
        tied = {}
        for slot in self._store.slots:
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

    # Pickling and copying.

    def __getstate__(self) -> dict[str, Any]:
        """Plain data and public classes only, so that no later release need know the private names of this one."""
        self._refuse_checkpoint_in_swap()
        return self._fields()

    def _fields(self) -> dict[str, Any]:
        self._take_in()
        store, view = self._store, self._view
        options = ("rules", "trainable_only", "dtype", "device", "copies", "shared", "frozen", "thawed", "numbers")
        data = {
            "store": {option: getattr(store, option) for option in options},
            "slots": [(slot.paths, slot.rule, _upgrade.plain_spec(slot.spec), slot.tensors) for slot in store.slots],
            "counts": self._counts()._asdict(),
            "supplied": (view.tree, view.coerce_dtype) if isinstance(view, SuppliedView) else None,
        }
        return {field: value for field, value in vars(self).items() if field not in _UNPICKLED} | {"_data": data}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        # The live tree is not walked here: an average inside its own model is unpickled before that model is whole.
        fields = dict(_upgrade.average_fields(saved))
        data = fields.pop("_data")
        vars(self).update(fields)
        slots = []
        for paths, rule, (shape, dtype, device, layout), tensors in data["slots"]:
            slots.append(
                Slot(paths, rule, leaves.Spec(shape, dtype, device, layout and sharding.Sharding(*layout)), tensors)
            )
        counts = Counts(**data["counts"])
        if counts.mean_step is None:  # Earlier releases did not track that of a regular run.
            counts = counts._replace(mean_step=self._timing().mean_step(counts.step))
        self._start(Store(**data["store"], slots=slots), counts, data["supplied"] and SuppliedView(*data["supplied"]))

    def __deepcopy__(self, memo: dict[int, Any]) -> "AverageModule":
        """Copy the live tree too. Left to `deepcopy`, a patched `forward` would go on running the original."""
        walk, _ = self._read()
        # If the caller's deepcopy has reached the model first, that copy is the caller's, and may be unfinished.
        copies_the_model = not any(id(root) in memo for root in walk.roots)
        new = memo[id(self)] = type(self).__new__(type(self))
        new.__setstate__(copy.deepcopy(self._fields(), memo))
        if copies_the_model and walk.roots:
            copies = [memo[id(root)] for root in walk.roots]
            clone.finish_deep_copy(walk, copies, memo, "To keep the average as it is, use ema.weights().")
        return new

    # What a parent module, and torch's tools, call.

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Add the state to what `state_dict()` is collecting, here or in a parent."""
        state = self._state()
        if destination and isinstance(self._view, SuppliedView):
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
            slot = self._store.by_path.get(path)
            if slot is not None:
                if self._plan is not None:
                    self._plan.wait()
                return slot.exported(index)
        elif attribute in self._metadata_keys:
            return self._state()[attribute]
        return super().__getattr__(attribute)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "AverageModule":
        """Every move and cast comes through here. The average follows a move and `share_memory()`, but no cast."""
        self._take_in()
        self._drop_plan()
        self._restart_stillness()  # Its checksums are on the device.
        for device in {slot.tensors[0].device for slot in self._store.slots}:
            sample = fn(torch.empty(1, device=device))  # The function may also cast, so it is only tried on this.
            if sample.device != device and self._store.device is None:
                self._move_to(sample.device)
            elif sample.is_cpu and sample.is_shared():
                for slot in self._store.slots:
                    for tensor in slot.tensors:
                        tensor.share_memory_()
        if self._view is not None:
            self._read()  # This makes the view let go of the memory that the model and the store have left.
        return self

    def _move_to(self, device: torch.device) -> None:
        if isinstance(self._view, SuppliedView):
            self._view.move(device)
        else:
            self._take_store(self._store.moved_to(device))
