"""A store and its clock as a flat dict of tensors, called a state. docs/formats.md describes the format.

`save` makes a state. `check` makes sure that a state fits a store, and gives the writes that would load it. Nothing
here writes to an average, so a state that is refused has changed nothing.
"""

import contextlib
import json
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base import errors
from .._base.errors import name, names
from .._tree import sharding
from .._tree.leaves import category
from .._tree.walk import path_of_key
from .clock import COUNTERS, Clock, Counts, saved_counts
from .lag import Timing
from .store import Slot, Store, Write

FORMAT_VERSION = 1
_LONGEST_SETTING = 160
_SAME_MODEL = "Load it into an average of the same model, built with the same rules."


# Keys. That of "head.weight" is "average/head/weight", and that of its second average "average1/head/weight".


def key(path: str, index: int = 0) -> str:
    """The key of one of a path's averages. It has no dot, which torch's tools would read as a step into a submodule."""
    escaped = path.replace("%", "%25").replace("/", "%2F")
    return f"average{index or ''}/" + escaped.replace(".", "/")


def part(slot: Slot) -> str:
    """What follows the key of a shard that is a plain tensor, such as "%[0:512]". For any other leaf, nothing.

    With it, no rank can take another's shard for its own.
    """
    layout = slot.spec.sharding
    if layout and layout.part:
        return f"%{layout.part}"
    return ""


def whole_key(key: str) -> str:
    """A key without its `part`."""
    return key.partition("%[")[0]


def parse(key: str) -> tuple[int, str]:
    """The index and the path from which a key was made."""
    head, _, escaped = whole_key(key).partition("/")
    index = int(head.removeprefix("average") or 0)
    path = escaped.replace("/", ".").replace("%2F", "/").replace("%25", "%")
    return index, path


# Text, which a state can hold only as a tensor.


def unpack(tensor: Tensor) -> str:
    return bytes(tensor.tolist()).decode().rstrip()


def _shortened(settings: Mapping[str, str]) -> dict[str, str]:
    """The settings as they are recorded. A long one is cut, and ends in a checksum so that a change still shows."""
    shortened = {}
    for setting, text in settings.items():
        text = text.encode("ascii", "replace").decode()
        if len(text) > _LONGEST_SETTING:
            text = f"{text[:140]}...{zlib.crc32(text.encode()):08x}"
        shortened[setting] = text
    return shortened


# Saving.


@torch.inference_mode(False)
def save(store: Store, clock: Clock, counts: Counts, settings: Mapping[str, str]) -> dict[str, Tensor]:
    """The state. Its tensors are the memory of the store and of the clock, so a load in place reaches those."""
    clock.record(counts, _shortened(settings))
    state = {counter: clock.tensor(counter) for counter in COUNTERS}
    state["format_version"] = torch.tensor(FORMAT_VERSION, device="cpu")
    state["settings"] = clock.tensor("settings")
    for slot in store.slots:
        for index in range(len(slot.tensors)):
            state[key(slot.paths[0], index) + part(slot)] = slot.exported(index)
    return state


def gathered(state: Mapping[str, Tensor], keep: bool) -> dict[str, Tensor]:
    """A state with full, contiguous tensors on the CPU. A collective. A rank that does not `keep` gets nothing."""
    whole_state = {}
    for key, value in state.items():
        whole = sharding.full(value)
        if keep:
            whole_state[whole_key(key)] = whole.cpu().contiguous()
    return whole_state


# Checking a state before it is loaded.


class Loaded(NamedTuple):
    """A checkpoint that has passed every check."""

    store: Store  # The one to write to. Under `trainable_only`, it averages the leaves that the state does.
    writes: list[Write]
    counts: Counts
    changed: dict[str, str]  # For each setting that differs, a phrase that says how.


def check(state: Mapping[str, Any], store: Store, settings: Mapping[str, str], timing: Timing) -> Loaded:
    """What loading this state into a store with these settings would do, or an error if it does not fit."""
    check_version(state)
    counters = [_counter(state, counter) for counter in COUNTERS]
    with recorded_settings(state) as saved:
        counts = saved_counts(counters, saved, timing)
    if counts.applied_at > counts.step:
        raise ValueError("The checkpoint's 'applied_at' is past its 'step', so it is damaged. Use another.")
    writes = _checked_writes(state, store)

    changed = {}
    for setting, value in _shortened(settings).items():
        if saved.get(setting) != value:
            changed[setting] = f"{setting} is {saved.get(setting)} in the checkpoint, but {value} here"
    if "dtype" not in changed and (narrowing := _describe_narrowing(writes)):
        changed["dtype"] = narrowing
    return Loaded(store, writes, counts, changed)


def check_version(state: Mapping[str, Any]) -> None:
    """Refuse what is no state of ours, or one of a later format."""
    if "format_version" not in state:
        found = f"its keys are {names(map(str, state))}" if state else "it is empty"
        raise ValueError(
            f"The checkpoint has no 'format_version', so it is not an emapytree state: {found}. For another "
            f"library's checkpoint or plain model weights, use emapytree.migrate.import_state."
        )
    version = _counter(state, "format_version")
    if version != FORMAT_VERSION:
        raise ValueError(
            f"The checkpoint has format version {version}, but this emapytree reads version "
            f"{FORMAT_VERSION}. Upgrade emapytree."
        )


@contextlib.contextmanager
def recorded_settings(state: Mapping[str, Any]) -> Iterator[dict[str, str]]:
    """Gives the settings that a state records. A failure to make sense of them in the block is reported as damage."""
    try:
        yield dict(json.loads(unpack(state["settings"])))
    except (KeyError, AttributeError, TypeError, ValueError) as error:
        raise ValueError("The checkpoint's 'settings' are missing or damaged. Use another.") from error


def _counter(state: Mapping[str, Any], counter: str) -> int:
    value: Any = state.get(counter)
    is_one_integer = isinstance(value, Tensor) and value.numel() == 1 and category(value.dtype) == "integer"
    if not is_one_integer or value < 0:
        raise ValueError(
            f"The checkpoint's {counter!r} should be a tensor with one non-negative integer, but is "
            f"{value!r}. Load the state as it was saved, without casting it."
        )
    return int(value)


def paths_in(state: Mapping[str, Any]) -> set[str]:
    """The paths that have an average in a state."""
    return {parse(given_key)[1] for given_key in state if _is_key_of_average(given_key)}


def _is_key_of_average(given_key: Any) -> bool:
    return isinstance(given_key, str) and re.match(r"average\d*/", given_key) is not None


def _checked_writes(state: Mapping[str, Any], store: Store) -> list[Write]:
    """One write for each tensor of the store. The state may have a tied leaf under any of its paths, or several."""
    state, given_as_shards = _under_own_keys(state, store)
    expected = {"format_version", "settings", *COUNTERS}
    found = []
    for slot in store.slots:
        for index in range(len(slot.tensors)):
            values = {path: state[key(path, index)] for path in slot.paths if key(path, index) in state}
            found.append((slot, index, values))
            # An average that is missing is reported under its first path.
            expected.update(key(path, index) for path in values or slot.paths[:1])
    # Where the tree has a Python number for now, the state may have the array that it had become.
    expected.update(key(path) for path in store.numbers if key(path) in state)
    if mismatch := errors.difference(map(str, state), expected):
        as_paths = mismatch.replace("'average/", "'").replace("/", ".")
        raise ValueError(f"The checkpoint does not match this average: it {as_paths}. {_SAME_MODEL}")
    return [(slot, index, fitted(slot, values, slot in given_as_shards)) for slot, index, values in found]


def _under_own_keys(state: Mapping[str, Any], store: Store) -> tuple[dict[str, Any], set[Slot]]:
    """The state with each average under `key`, and the slots for which it has this rank's shard as a plain tensor."""
    renamed = {}
    given_as_shards = set()
    for given_key, value in state.items():
        stored = _stored_under(given_key, store)
        if stored is None:
            renamed[given_key] = value
            continue
        index, path = stored
        slot = store.by_path[path]
        if given_part := given_key.removeprefix(whole_key(given_key)):
            if given_part != part(slot):
                raise _foreign_shard(path)
            given_as_shards.add(slot)
        # If the state has the store's own key as well, this one stays as it is and is reported as unexpected.
        own_key = key(path, index)
        renamed[given_key if own_key in state else own_key] = value
    return renamed, given_as_shards


def _stored_under(given_key: Any, store: Store) -> tuple[int, str] | None:
    """The index and the store's path that a key of a state stands for. None if it is not one of the store's."""
    if not _is_key_of_average(given_key):
        return None
    index, path = parse(given_key)
    # Release 0.1 had the wrappers of Fabric and DeepSpeed in its paths.
    unwrapped = path_of_key(path)
    for candidate in (path, unwrapped, unwrapped.removeprefix("module.")):
        if candidate in store.by_path:
            return index, candidate
    return None


def _describe_narrowing(writes: list[Write]) -> str | None:
    """A phrase about the first average that has more digits in the checkpoint than the store can keep."""
    for slot, index, value in writes:
        tensor = slot.tensors[index]
        if slot.rule == "average" and value.element_size() > tensor.element_size():
            return f"{name(slot.paths[0])} is {value.dtype} in the checkpoint, but {tensor.dtype} here"
    return None


def check_weights(weights: Mapping[str, Any], store: Store) -> list[Write]:
    """The writes that make `{path: tensor}` the average. Shared leaves and modules' extra state are passed over."""
    unstored = store.shared | store.numbers
    given = [path for path in weights if path not in unstored and not str(path).endswith("_extra_state")]
    # One path of a tied leaf is enough, so a slot is missing only if none of its paths is given.
    missing = [slot.paths[0] for slot in store.slots if weights.keys().isdisjoint(slot.paths)]
    known = [path for path in given if path in store.by_path]
    if mismatch := errors.difference(map(str, given), known + missing):
        raise ValueError(
            f"The checkpoint does not match the tree: it {mismatch}. Build the EMAPytree on the same model, or "
            f"rename the keys."
        )
    writes = []
    for slot in store.slots:
        values = {path: weights[path] for path in slot.paths if path in weights}
        writes.append((slot, 0, fitted(slot, values)))
    return writes


# Checking one saved leaf.


def fitted(slot: Slot, values: Mapping[str, Any], is_shard: bool = False) -> Tensor:
    """This rank's part of a saved leaf, given under one or more of its paths, checked against its slot.

    With `is_shard`, a plain tensor is known to be this rank's shard already. Otherwise it is the whole leaf.
    """
    first, *others = [_own_part(slot, path, value, is_shard) for path, value in values.items()]
    for other in others:
        if not torch.allclose(other.to(first), first, rtol=0, atol=0, equal_nan=True):
            raise ValueError(f"{names(values)} are tied here, but differ in the checkpoint. {_SAME_MODEL}")
    return first


def _own_part(slot: Slot, path: str, value: Any, is_shard: bool) -> Tensor:
    if not isinstance(value, Tensor) or value.is_meta or value.layout != torch.strided:
        raise TypeError(
            f"{name(path)} in the checkpoint is not a dense tensor with values. Load the state as it was saved."
        )
    layout = slot.spec.sharding
    saved_layout = sharding.layout_of(value)
    if saved_layout and saved_layout != layout:
        raise ValueError(
            f"{name(path)} in the checkpoint is sharded differently. Move it with ema.save() and ema.load(), or with "
            f"torch.distributed.checkpoint."
        )

    if isinstance(saved_layout, sharding.Sharding) and isinstance(layout, sharding.Sharding):
        # It is a DTensor. The layouts are equal also if another rank pickled it, so the shard itself is looked at.
        shard = sharding.local(value)
        if saved_layout.position() != layout.position() or shard.shape != slot.spec.shape:
            raise _foreign_shard(path)
        _check_shape_and_dtype(slot, path, value, layout.shape)
        return shard

    is_whole = saved_layout is None and not is_shard
    if layout and is_whole:
        _check_shape_and_dtype(slot, path, value, layout.shape)
        return layout.cut(value)

    _check_shape_and_dtype(slot, path, value, slot.spec.shape)
    return value


def _check_shape_and_dtype(slot: Slot, path: str, value: Tensor, shape: tuple[int, ...]) -> None:
    what = f"{name(path)} in the checkpoint"
    takes_any_shape = slot.rule == "copy" and not slot.spec.sharding
    if value.shape != shape and not takes_any_shape:
        raise ValueError(f"{what} has shape {tuple(value.shape)}, but its average has {tuple(shape)}. {_SAME_MODEL}")
    if category(value.dtype) != category(slot.spec.dtype):
        raise TypeError(f"{what} has dtype {value.dtype}, but the leaf has {slot.spec.dtype}. {_SAME_MODEL}")


def _foreign_shard(path: str) -> ValueError:
    return ValueError(
        f"{name(path)} in the checkpoint is the shard of another rank, or of another number of ranks: state_dict() "
        f"holds only one rank's part. Write checkpoints with ema.save(), or with torch.distributed.checkpoint."
    )
