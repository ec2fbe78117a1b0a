"""Leaves of every kind (torch, DTensor, NumPy, JAX) as plain torch tensors, and back."""

import copy
import sys
import warnings
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._base import memory, torch_private
from .._base.errors import name
from .._base.memory import plain
from .containers import NAMESPACE
from .sharding import Layout, Sharding, hidden_by, is_dtensor, layout_of, local

# The classes whose tensors are no more than their memory. The view's copy-on-write adds its own.
PLAIN: set[type] = {Tensor, nn.Parameter}
CPU = torch.device("cpu")
SHARE_IT = "To leave it out of the average, give it the rule 'share'."


class Spec(NamedTuple):
    """What is known of a leaf without reading its values. A sharded leaf's shape is that of this rank's shard."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    sharding: Layout | None = None


def is_jax(value: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array)


def is_prng_key(value: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and is_jax(value) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def is_array(value: Any) -> bool:
    """Whether this is a numeric array. String, object, date and record arrays are not."""
    if isinstance(value, Tensor):
        return True
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc" or value.dtype.type.__module__ == "ml_dtypes"
    return is_jax(value)


def is_immutable(leaf: Any) -> bool:
    return not isinstance(leaf, Tensor | np.ndarray) and is_array(leaf)


def is_deleted(leaf: Any) -> bool:
    """Whether this is a JAX array that was donated."""
    return is_jax(leaf) and leaf.is_deleted()


def category(dtype: torch.dtype) -> Literal["complex", "float", "integer"]:
    return "complex" if dtype.is_complex else "float" if dtype.is_floating_point else "integer"


def describe(path: str, leaf: Any) -> Spec:
    """Refuses, by name, every leaf that cannot be averaged."""
    if isinstance(leaf, Tensor):
        sharding, leaf = layout_of(leaf), local(leaf)
        if isinstance(sharding, Sharding) and any(placement.is_partial() for placement in sharding.placements):
            raise ValueError(f"{name(path)} is a DTensor with a pending reduction. Redistribute it first.")
        _check_tensor(path, leaf)
        return Spec(leaf.shape, leaf.dtype, leaf.device, sharding)
    if not is_array(leaf):
        raise TypeError(
            f"{name(path)} is a {type(leaf).__name__}, which holds tensors but is not a known container. "
            f"Use a dict, dataclass or nn.Module, or register the type: optree.register_pytree_node("
            f"{type(leaf).__name__}, flatten, unflatten, namespace={NAMESPACE!r}). {SHARE_IT}"
        )
    if isinstance(leaf, np.ma.MaskedArray):
        raise TypeError(f"{name(path)} is a masked array. Pass its data and its mask as two arrays.")
    device = _jax_device(path, leaf) if is_jax(leaf) else CPU
    if is_prng_key(leaf):
        jax = sys.modules["jax"]
        leaf = jax.eval_shape(jax.random.key_data, leaf)
    dtype = getattr(torch, leaf.dtype.name, None)
    if not isinstance(dtype, torch.dtype) or leaf.dtype.name.endswith(("int1", "int2", "int4")):
        raise TypeError(f"{name(path)} has dtype {leaf.dtype}, which torch lacks. Cast it. {SHARE_IT}")
    return Spec(leaf.shape, dtype, device)


def has_values(path: str, leaf: Any) -> bool:
    """Whether `describe` accepts the leaf."""
    try:
        describe(path, leaf)
    except (TypeError, ValueError, RuntimeError):
        return False
    return True


def has_memory(leaf: Any) -> bool:
    """Whether `as_tensor` gives a tensor on the leaf's own memory."""
    return is_array(leaf) and is_viewable(leaf) and has_values("", leaf)


def _check_tensor(path: str, tensor: Tensor) -> None:
    if isinstance(tensor, memory.LAZY):
        raise ValueError(f"{name(path)} belongs to a lazy module. Run one forward pass first.")
    if engine := hidden_by(tensor):
        raise TypeError(
            f"{name(path)} is partitioned by {engine}, and the module that has its shard is not in the tree. Average "
            f"the model and not its parameters; under FSDP1, a FullyShardedDataParallel and not a module inside one."
        )
    if tensor.is_meta:
        raise ValueError(f"{name(path)} is on the meta device and has no values. Materialise the model first.")
    if tensor.is_nested or tensor.is_quantized or tensor.layout != torch.strided:
        kind = "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else str(tensor.layout)
        raise TypeError(f"{name(path)} is a {kind} tensor. Convert it to a plain dense one. {SHARE_IT}")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        remedy = f"Convert it to a plain tensor. {SHARE_IT}"
        if tensor.requires_grad:
            remedy = (
                "It is trained, so it must not be shared. Build the average on a dict of the inner tensors that "
                "hold the values (torchao's float8 weights keep them in `_tensor`), and evaluate in swapped()."
            )
        raise TypeError(f"{name(path)} is a {type(tensor).__name__}, a tensor subclass that hides its memory. {remedy}")
    if not torch_private.has_storage(tensor):
        raise TypeError(f"{name(path)} is traced by torch.func. Use emapytree.functional inside transforms.")
    if not memory.is_backed(tensor):
        raise RuntimeError(
            f"The storage of {name(path)} was freed or shrunk, as sharding engines do between steps. Call while "
            f"the tensor has its values, or average the sharded model itself."
        )


def _jax_device(path: str, leaf: Any) -> torch.device:
    if isinstance(leaf, sys.modules["jax"].core.Tracer):
        raise TypeError(f"{name(path)} is a traced value. Inside jit, scan or vmap, use emapytree.functional.")
    device, *others = leaf.sharding.device_set
    if others:
        raise ValueError(
            f"{name(path)} is sharded over {1 + len(others)} devices. Use emapytree.functional, which "
            f"keeps the sharding."
        )
    on_cuda = device.platform == "gpu" and torch.cuda.is_available()
    return torch.device("cuda", device.local_hardware_id) if on_cuda else CPU


def _viewable(array: Any) -> bool:
    return bool(
        array.dtype.isnative
        and array.flags.aligned
        and all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    )


def is_viewable(leaf: Any) -> bool:
    """Whether `as_tensor` gives a lasting view of the leaf, and not a copy or a loan."""
    return isinstance(leaf, Tensor) or (isinstance(leaf, np.ndarray) and _viewable(leaf))


def is_writable(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) or (isinstance(leaf, np.ndarray) and leaf.flags.writeable)


def as_tensor(path: str, leaf: Any) -> Tensor:
    """The values of a leaf that `describe` accepted, without a copy where possible."""
    if isinstance(leaf, Tensor):
        tensor = local(leaf)
        return tensor if type(tensor) in PLAIN else plain(tensor)
    if is_jax(leaf):
        if leaf.is_deleted():
            raise RuntimeError(
                f"{name(path)} was deleted, probably donated to a jitted step. Pass each step's new tree: "
                f"ema.update(params)."
            )
        if is_prng_key(leaf):
            leaf = sys.modules["jax"].random.key_data(leaf)
        if _jax_device(path, leaf) != CPU:
            return torch.from_dlpack(leaf)  # type: ignore[attr-defined]
    array = np.asarray(leaf)
    if not _viewable(array):
        array = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    dtype = getattr(torch, array.dtype.name)
    if array.dtype.type.__module__ == "ml_dtypes":
        array = array.view(f"i{array.itemsize}")
    if array.flags.writeable:
        return torch.from_numpy(array).view(dtype)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of writes; `is_writable` guards every one.
        return torch.from_numpy(array).view(dtype)


def _as_numpy(tensor: Tensor, dtype: np.dtype[Any]) -> Any:
    if dtype.type.__module__ == "ml_dtypes":
        return tensor.view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy(force=True).view(dtype)
    return tensor.numpy(force=True).astype(dtype, copy=False)


def like(leaf: Any, tensor: Tensor) -> Any:
    """`tensor` as the leaf's kind of array, without gradients. Mutable kinds alias it."""
    if isinstance(leaf, Tensor):
        tensor = plain(tensor)
        if is_dtensor(leaf):
            tensor = Sharding.of(leaf).wrap(tensor)
        elif type(leaf) not in PLAIN:
            return _as_subclass(leaf, tensor)
        return nn.Parameter(tensor, requires_grad=False) if isinstance(leaf, nn.Parameter) else tensor
    key = is_prng_key(leaf)
    dtype = np.dtype("uint32") if key else leaf.dtype
    if getattr(torch, dtype.name) != tensor.dtype:
        dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))  # JAX or ml_dtypes makes bfloat16 known by name.
    array = _as_numpy(tensor, dtype)
    if not is_jax(leaf):
        return array[()] if isinstance(leaf, np.generic) else array
    jax = sys.modules["jax"]
    # JAX may adopt the buffer, and assumes that it never changes.
    array = jax.device_put(array.copy(), leaf.sharding)
    return jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf)) if key else array


def _as_subclass(leaf: Tensor, tensor: Tensor) -> Tensor:
    """With the leaf's attributes too: a 4-bit weight means nothing without its scales."""
    # The view's copy-on-write changes a tensor's class for a while, and gives it one more attribute.
    kind = getattr(type(leaf), "unprotected_class", type(leaf))
    result: Tensor = tensor.as_subclass(kind)
    for key, value in vars(leaf).items():
        if key != "_protection":
            vars(result)[key] = None if isinstance(value, nn.Module) else copy.deepcopy(value)
    return result


def read_only(leaf: Any) -> Any:
    """A NumPy array as a view that cannot be written. Anything else as it is."""
    if isinstance(leaf, np.ndarray):
        leaf = leaf.view()
        leaf.flags.writeable = False
    return leaf


def write(path: str, leaf: Any, values: Tensor) -> None:
    """Set a writable leaf's values, converting dtype and device."""
    with torch_private.inference_mode(True):  # The one mode that may write both ordinary and inference tensors.
        target = as_tensor(path, leaf)
        for dim, (size, stride) in enumerate(zip(target.shape, target.stride())):
            if size > 1 and stride == 0:
                target, values = target.narrow(dim, 0, 1), values.narrow(dim, 0, 1)
        target.copy_(memory.castable(values, target))
        if not is_viewable(leaf):
            leaf[...] = _as_numpy(target, leaf.dtype)


def assign(path: str, leaf: Any, values: Tensor) -> None:
    """Like `write`, but a tensor of another shape takes that of the values."""
    if isinstance(leaf, Tensor) and local(leaf).shape != values.shape:
        with torch.inference_mode(False):
            leaf.data = leaf.new_empty(values.shape)
    write(path, leaf, values)


def identity(leaf: Any) -> Hashable:
    """Equal for leaves that are tied. Immutable arrays never are: one that appears twice is a coincidence."""
    if isinstance(leaf, Tensor):
        tensor = local(leaf)
        return memory.identity(tensor) if is_inspectable(tensor) else id(leaf)
    return fingerprint(leaf) if isinstance(leaf, np.ndarray) and leaf.size else object()


def is_inspectable(leaf: Any) -> bool:
    """Whether this is an ordinary dense tensor, with a pointer and strides."""
    return type(leaf) in PLAIN and memory.is_dense(leaf)


def fingerprint(leaf: Any) -> Hashable:
    """Changes when a viewable leaf stops matching the tensor that `as_tensor` made of it."""
    if isinstance(leaf, np.ndarray):
        return leaf.ctypes.data, leaf.shape, leaf.strides, leaf.dtype
    return id(local(leaf)) if is_dtensor(leaf) else (memory.identity(leaf), leaf.untyped_storage().nbytes())


def is_wrapper(leaf: Any) -> bool:
    """Whether this is a DTensor, a NumPy array or a plain subclass of Tensor: what has a `fingerprint`."""
    if isinstance(leaf, np.ndarray) or is_dtensor(leaf):
        return True
    return isinstance(leaf, Tensor) and type(leaf) not in PLAIN and memory.is_dense(leaf)
