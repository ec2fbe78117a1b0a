"""A store and its clock as a flat dict of tensors. docs/checkpoints.md describes the format."""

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
from . import lag
from .clock import COUNTERS, Clock
from .store import Slot, Store

FORMAT_VERSION = 1
SETTINGS_BYTES = 2048  # Fixed, because torch.distributed.checkpoint loads into tensors of the same shape.
_SAME_MODEL = "Load it into an average of the same model, built with the same rules."


def key(path: str, index: int = 0) -> str:
    # torch's tools read a dot in a key as a step into a submodule.
    return f"average{index or ''}/" + path.replace("%", "%25").replace("/", "%2F").replace(".", "/")


def part(slot: Slot) -> str:
    """What follows the key of a shard that is a plain tensor. No rank can then take another's for its own."""
    which = slot.spec.sharding.part if slot.spec.sharding else ""
    return which and f"%{which}"


def whole_key(key: str) -> str:
    return key.partition("%[")[0]


def parse(key: str) -> tuple[int, str]:
    """The inverse of `key`."""
    head, _, path = whole_key(key).partition("/")
    return int(head.removeprefix("average") or 0), path.replace("/", ".").replace("%2F", "/").replace("%25", "%")


def pack(text: str, size: int) -> Tensor:
    return torch.tensor(list(text.encode().ljust(size)), dtype=torch.uint8, device="cpu")


def unpack(tensor: Tensor) -> str:
    return bytes(tensor.tolist()).decode().rstrip()


def _shortened(settings: Mapping[str, str]) -> dict[str, str]:
    plain = {setting: text.encode("ascii", "replace").decode() for setting, text in settings.items()}
    return {
        setting: text if len(text) <= 160 else f"{text[:140]}...{zlib.crc32(text.encode()):08x}"
        for setting, text in plain.items()
    }


@torch.inference_mode(False)
def save(store: Store, clock: Clock, settings: Mapping[str, str]) -> dict[str, Tensor]:
    state = {counter: clock.as_tensor(counter) for counter in COUNTERS}
    state["format_version"] = torch.tensor(FORMAT_VERSION, device="cpu")
    recorded = _shortened(settings)
    if clock.mean_step is not None:  # With a key of its own, torch.distributed.checkpoint would refuse older states.
        recorded["mean_step"] = repr(clock.mean_step)
    state["settings"] = pack(json.dumps(recorded), SETTINGS_BYTES)
    copies = []
    for slot in store.slots:
        for index, tensor in enumerate(slot.tensors):
            exported = state[key(slot.paths[0], index) + part(slot)] = slot.exported(index)
            if not tensor.is_contiguous():
                copies.append((tensor, sharding.local(exported)))
    store.copies_handed_out = copies
    return state


def gathered(state: Mapping[str, Tensor], keep: bool) -> dict[str, Tensor]:
    """A state with full tensors, on the CPU. A collective, in which a rank that does not `keep` gets nothing."""
    whole = ((whole_key(key), sharding.full(value)) for key, value in state.items())
    return {key: value.cpu() for key, value in whole if keep}


class Loaded(NamedTuple):
    """A checkpoint that has passed every check."""

    writes: list[tuple[Slot, int, Tensor]]  # For `Store.write`.
    clock: Clock
    changed: dict[str, str]  # For each setting that differs, how.


def check_version(state: Mapping[str, Any]) -> None:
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


def check(state: Mapping[str, Any], store: Store, settings: Mapping[str, str], timing: lag.Timing) -> Loaded:
    check_version(state)
    clock = Clock(*(_counter(state, counter) for counter in COUNTERS))  # type: ignore[arg-type]
    if clock.applied_at > clock.step:
        raise ValueError("The checkpoint's 'applied_at' is past its 'step', so it is damaged. Use another.")
    with recorded_settings(state) as saved:
        clock.mean_step = lag.saved_mean_step(saved, clock.step, timing)
    changed = {
        setting: f"{setting} is {saved.get(setting)} in the checkpoint, but {value} here"
        for setting, value in _shortened(settings).items()
        if saved.get(setting) != value
    }

    state, shards = _under_own_keys(state, store)
    targets, expected = [], {"format_version", "settings", *COUNTERS}
    for slot in store.slots:
        for index in range(len(slot.tensors)):
            present = [path for path in slot.paths if key(path, index) in state]
            expected.update(key(path, index) for path in present or slot.paths[:1])
            targets.append((slot, index, {path: state[key(path, index)] for path in present}))
    if mismatch := errors.difference(map(str, state), expected):
        paths = mismatch.replace("'average/", "'").replace("/", ".")
        raise ValueError(f"The checkpoint does not match this average: it {paths}. {_SAME_MODEL}")
    writes = [(slot, index, fitted(slot, values, slot in shards)) for slot, index, values in targets]
    for slot, index, value in writes:
        tensor = slot.tensors[index]
        if slot.rule == "average" and value.element_size() > tensor.element_size() and "dtype" not in changed:
            changed["dtype"] = f"{name(slot.paths[0])} is {value.dtype} in the checkpoint, but {tensor.dtype} here"
    return Loaded(writes, clock, changed)


def _under_own_keys(state: Mapping[str, Any], store: Store) -> tuple[dict[str, Any], set[Slot]]:
    """The state with each average under `key`, and the slots for which it has this rank's shard as a plain tensor."""
    renamed, shards = {}, set()
    for given, value in state.items():
        if isinstance(given, str) and re.match(r"average\d*/", given):
            index, path = parse(given)
            # Release 0.1 had the wrappers of Fabric and DeepSpeed in its paths.
            paths = (path, path_of_key(path), path_of_key(path).removeprefix("module."))
            path = next((path for path in paths if path in store.by_path), path)
            slot, which = store.by_path.get(path), given.removeprefix(whole_key(given))
            if slot and which:
                if which != part(slot):
                    raise _foreign_shard(path)
                shards.add(slot)
            if slot and key(path, index) not in state:
                given = key(path, index)
        renamed[given] = value
    return renamed, shards


def _foreign_shard(path: str) -> ValueError:
    return ValueError(
        f"{name(path)} in the checkpoint is the shard of another rank, or of another number of ranks: state_dict() "
        f"holds only one rank's part. Write checkpoints with ema.save(), or with torch.distributed.checkpoint."
    )


def check_weights(weights: Mapping[str, Any], store: Store) -> list[tuple[Slot, int, Tensor]]:
    """The writes that make `{path: tensor}` the average. Shared leaves and modules' extra state are passed over."""
    given = [path for path in weights if path not in store.shared and not str(path).endswith("_extra_state")]
    absent = [slot.paths[0] for slot in store.slots if weights.keys().isdisjoint(slot.paths)]
    if mismatch := errors.difference(map(str, given), [*absent, *(path for path in given if path in store.by_path)]):
        raise ValueError(
            f"The checkpoint does not match the tree: it {mismatch}. Build the EMAPytree on the same model, or "
            f"rename the keys."
        )
    return [(slot, 0, fitted(slot, {p: weights[p] for p in slot.paths if p in weights})) for slot in store.slots]


def _counter(state: Mapping[str, Any], counter: str) -> int:
    value = state.get(counter)
    if not isinstance(value, Tensor) or value.numel() != 1 or category(value.dtype) != "integer" or value < 0:
        raise ValueError(
            f"The checkpoint's {counter!r} should be a tensor with one non-negative integer, but is "
            f"{value!r}. Load the state as it was saved, without casting it."
        )
    return int(value)


def fitted(slot: Slot, values: Mapping[str, Any], is_shard: bool = False) -> Tensor:
    """This rank's part of a saved leaf, given under one or more of its paths, checked against its slot."""
    parts = []
    for path, value in values.items():
        what, spread = f"{name(path)} in the checkpoint", slot.spec.sharding
        if not isinstance(value, Tensor) or value.is_meta or value.layout != torch.strided:
            raise TypeError(f"{what} is not a dense tensor with values. Load the state as it was saved.")
        given = sharding.layout_of(value)
        if given and given != spread:
            raise ValueError(
                f"{what} is sharded differently. Move it with ema.save() and ema.load(), or with "
                f"torch.distributed.checkpoint."
            )
        is_dtensor = isinstance(given, sharding.Sharding)
        if is_dtensor and (given.position(), sharding.local(value).shape) != (spread.position(), slot.spec.shape):  # type: ignore[union-attr]
            raise _foreign_shard(path)
        whole = None if given or is_shard else spread  # The layout by which the value has yet to be cut.
        shape = spread.shape if spread and (whole or is_dtensor) else slot.spec.shape
        if value.shape != shape and (slot.rule != "copy" or spread):
            raise ValueError(
                f"{what} has shape {tuple(value.shape)}, but its average has {tuple(shape)}. {_SAME_MODEL}"
            )
        if category(value.dtype) != category(slot.spec.dtype):
            raise TypeError(f"{what} has dtype {value.dtype}, but the leaf has {slot.spec.dtype}. {_SAME_MODEL}")
        parts.append(whole.cut(value) if whole else sharding.local(value))
    if not all(torch.allclose(part.to(parts[0]), parts[0], 0, 0, equal_nan=True) for part in parts[1:]):
        raise ValueError(f"{names(values)} are tied here, but differ in the checkpoint. {_SAME_MODEL}")
    return parts[0]
