"""Leaves of every kind (torch, DTensor, NumPy, JAX) as plain torch tensors, and back.

`describe` checks a leaf, `as_tensor` reads it, `write` sets its values, and `like` makes another of its kind. JAX is
never imported here: if the user has not imported it, no leaf can be one of its arrays.
"""

import copy
import sys
import warnings
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._base import memory, torch_private
from .._base.errors import name
from .._base.memory import plain
from .containers import NAMESPACE
from .sharding import Layout, Sharding, hidden_by, is_dtensor, layout_of, local

# The classes whose tensors are no more than their memory.
PLAIN: set[type] = {Tensor, nn.Parameter}
CPU = torch.device("cpu")
SHARE_IT = "To leave it out of the average, give it the rule 'share'."


class Spec(NamedTuple):
    """What is known of a leaf without reading its values. A sharded leaf's shape is that of this rank's shard."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    sharding: Layout | None = None


# The kinds of leaf.


def is_array(value: Any) -> bool:
    """Whether this is a numeric array. String, object, date and record arrays are not."""
    if isinstance(value, Tensor):
        return True
    if isinstance(value, np.ndarray | np.generic):
        # NumPy's letters for booleans, signed and unsigned integers, floats and complex numbers.
        return value.dtype.kind in "biufc" or _is_ml_dtype(value.dtype)
    return is_jax(value)


def is_jax(value: Any) -> bool:
    if isinstance(value, Tensor):  # From torch 2.14, torch.compile cannot trace JAX's own check on a tensor.
        return False
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array)


def is_prng_key(value: Any) -> bool:
    """Whether this is one of JAX's typed random keys, which wrap an array of integers."""
    if not is_jax(value):
        return False
    dtypes = sys.modules["jax"].dtypes
    return bool(dtypes.issubdtype(value.dtype, dtypes.prng_key))


def is_immutable(leaf: Any) -> bool:
    """Whether this is a JAX array or a NumPy scalar."""
    return is_array(leaf) and not isinstance(leaf, Tensor | np.ndarray)


def is_deleted(leaf: Any) -> bool:
    """Whether this is a JAX array that was donated."""
    return is_jax(leaf) and leaf.is_deleted()


def is_writable(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.flags.writeable
    return isinstance(leaf, Tensor)


def is_viewable(leaf: Any) -> bool:
    """Whether `as_tensor` gives a view of the leaf that may be kept.

    It gives a copy of a NumPy array that torch cannot view, and a view of a JAX array keeps that from being donated.
    """
    if isinstance(leaf, np.ndarray):
        return _torch_can_view(leaf)
    return isinstance(leaf, Tensor)


def is_inspectable(leaf: Any) -> bool:
    """Whether this is an ordinary dense tensor, with a pointer and strides."""
    return type(leaf) in PLAIN and memory.is_dense(leaf)


def is_wrapper(leaf: Any) -> bool:
    """Whether this is a DTensor, a NumPy array or a dense subclass of Tensor. Those have a `fingerprint`."""
    if isinstance(leaf, np.ndarray) or is_dtensor(leaf):
        return True
    is_subclass = isinstance(leaf, Tensor) and type(leaf) not in PLAIN
    return is_subclass and memory.is_dense(leaf)


def category(dtype: torch.dtype) -> Literal["complex", "float", "integer"]:
    """A leaf may be cast within its category, and keeps its average. Booleans count as integers."""
    if dtype.is_complex:
        return "complex"
    if dtype.is_floating_point:
        return "float"
    return "integer"


def _is_ml_dtype(dtype: np.dtype[Any]) -> bool:
    """Whether this is one of the dtypes, such as bfloat16, that the package ml_dtypes adds to NumPy."""
    return dtype.type.__module__ == "ml_dtypes"


def _torch_can_view(array: Any) -> bool:
    if not (array.dtype.isnative and array.flags.aligned):
        return False
    return all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)


# Checking a leaf.


def describe(path: str, leaf: Any) -> Spec:
    """The leaf's shape, dtype, device and sharding. Every leaf that cannot be averaged is refused here, by name."""
    if isinstance(leaf, Tensor):
        return _describe_tensor(path, leaf)
    if is_array(leaf):
        return _describe_array(path, leaf)
    raise TypeError(
        f"{name(path)} is a {type(leaf).__name__}, which holds tensors but is not a known container. "
        f"Use a dict, dataclass or nn.Module, or register the type: optree.register_pytree_node("
        f"{type(leaf).__name__}, flatten, unflatten, namespace={NAMESPACE!r}). {SHARE_IT}"
    )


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


def _describe_tensor(path: str, leaf: Tensor) -> Spec:
    layout = layout_of(leaf)
    if isinstance(layout, Sharding) and any(placement.is_partial() for placement in layout.placements):
        raise ValueError(f"{name(path)} is a DTensor with a pending reduction. Redistribute it first.")
    shard = local(leaf)
    _check_tensor(path, shard)
    return Spec(shard.shape, shard.dtype, shard.device, layout)


def _check_tensor(path: str, tensor: Tensor) -> None:
    """Refuse a tensor whose values do not lie in memory that a kernel can read."""
    if isinstance(tensor, memory.LAZY):
        raise ValueError(f"{name(path)} belongs to a lazy module. Run one forward pass first.")
    if engine := hidden_by(tensor):
        raise TypeError(
            f"{name(path)} is partitioned by {engine}, and the module that has its shard is not in the tree. Average "
            f"the model and not its parameters; under FSDP1, a FullyShardedDataParallel and not a module inside one."
        )
    if tensor.is_meta:
        raise ValueError(f"{name(path)} is on the meta device and has no values. Materialise the model first.")
    if kind := _special_format(tensor):
        raise TypeError(f"{name(path)} is a {kind} tensor. Convert it to a plain dense one. {SHARE_IT}")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        if tensor.requires_grad:
            remedy = (
                "It is trained, so it must not be shared. Build the average on a dict of the inner tensors that "
                "hold the values (torchao's float8 weights keep them in `_tensor`), and evaluate in swapped()."
            )
        else:
            remedy = f"Convert it to a plain tensor. {SHARE_IT}"
        raise TypeError(f"{name(path)} is a {type(tensor).__name__}, a tensor subclass that hides its memory. {remedy}")
    if not torch_private.has_storage(tensor):
        raise TypeError(f"{name(path)} is traced by torch.func. Use emapytree.functional inside transforms.")
    if not memory.is_backed(tensor):
        raise RuntimeError(
            f"The storage of {name(path)} was freed or shrunk, as sharding engines do between steps. Call while "
            f"the tensor has its values, or average the sharded model itself."
        )


def _special_format(tensor: Tensor) -> str | None:
    """How a tensor is stored, if not as plain numbers with strides."""
    if tensor.is_nested:
        return "nested"
    if tensor.is_quantized:
        return "quantized"
    if tensor.layout != torch.strided:
        return str(tensor.layout)
    return None


def _describe_array(path: str, array: Any) -> Spec:
    """For NumPy and JAX."""
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{name(path)} is a masked array. Pass its data and its mask as two arrays.")
    device = _jax_device(path, array) if is_jax(array) else CPU
    if is_prng_key(array):  # What is stored is the integers inside the key.
        jax = sys.modules["jax"]
        array = jax.eval_shape(jax.random.key_data, array)
    dtype = getattr(torch, array.dtype.name, None)
    # torch has names for integers of less than a byte, but no operations on them.
    is_below_a_byte = array.dtype.name.endswith(("int1", "int2", "int4"))
    if not isinstance(dtype, torch.dtype) or is_below_a_byte:
        raise TypeError(f"{name(path)} has dtype {array.dtype}, which torch lacks. Cast it. {SHARE_IT}")
    return Spec(array.shape, dtype, device)


def _jax_device(path: str, array: Any) -> torch.device:
    """The device on which torch gets to see a JAX array: its own GPU if torch has CUDA, or else the host."""
    if isinstance(array, sys.modules["jax"].core.Tracer):
        raise TypeError(f"{name(path)} is a traced value. Inside jit, scan or vmap, use emapytree.functional.")
    devices = array.sharding.device_set
    if len(devices) > 1:
        raise ValueError(
            f"{name(path)} is sharded over {len(devices)} devices. Use emapytree.functional, which keeps the sharding."
        )
    (device,) = devices
    if device.platform == "gpu" and torch.cuda.is_available():
        return torch.device("cuda", device.local_hardware_id)
    return CPU


# From a leaf to a tensor.


def as_tensor(path: str, leaf: Any) -> Tensor:
    """The values of a leaf that `describe` accepted, without a copy where possible."""
    if isinstance(leaf, Tensor):
        shard = local(leaf)
        return shard if type(shard) in PLAIN else plain(shard)
    if is_jax(leaf):
        return _from_jax(path, leaf)
    return _from_numpy(np.asarray(leaf))


def as_tensors(paths: Sequence[str], values: list[Any]) -> list[Tensor]:
    """`as_tensor` of each. Plain tensors alone, and JAX arrays on the host alone, go a list at a time."""
    if PLAIN.issuperset(map(type, values)):
        return values
    if "jax" in sys.modules and all(map(_is_plain_host_jax, values)):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns that these could be written, but they are only read.
            return [torch.from_numpy(np.asarray(value)) for value in values]
    return list(map(as_tensor, paths, values))


def _is_plain_host_jax(value: Any) -> bool:
    """Whether this is a JAX array that torch can view through NumPy as it is."""
    has_numpy_dtype = isinstance(value.dtype, np.dtype) and not _is_ml_dtype(value.dtype)
    is_live_jax = hasattr(value, "sharding") and not value.is_deleted()
    return has_numpy_dtype and is_live_jax and all(device.platform == "cpu" for device in value.sharding.device_set)


def _from_jax(path: str, array: Any) -> Tensor:
    if array.is_deleted():
        raise RuntimeError(
            f"{name(path)} was deleted, probably donated to a jitted step. Pass each step's new tree: "
            f"ema.update(params)."
        )
    if is_prng_key(array):
        array = sys.modules["jax"].random.key_data(array)
    if _jax_device(path, array) == CPU:
        return _from_numpy(np.asarray(array))
    return torch.from_dlpack(array)  # type: ignore[attr-defined]


def _from_numpy(array: Any) -> Tensor:
    if not _torch_can_view(array):
        array = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    dtype = getattr(torch, array.dtype.name)
    if _is_ml_dtype(array.dtype):  # `from_numpy` does not know these, so their bits cross as integers.
        array = array.view(f"i{array.itemsize}")
    if array.flags.writeable:
        return torch.from_numpy(array).view(dtype)
    with warnings.catch_warnings():
        # torch warns that the tensor could be written. The package asks `is_writable` before every write.
        warnings.simplefilter("ignore")
        return torch.from_numpy(array).view(dtype)


# From a tensor to a leaf.


def like(leaf: Any, tensor: Tensor) -> Any:
    """`tensor` as the leaf's kind of array, without gradients. Mutable kinds share its memory."""
    if isinstance(leaf, Tensor):
        return _like_tensor(leaf, plain(tensor))
    if is_jax(leaf):
        return _like_jax(leaf, tensor)
    array = _to_numpy(tensor, _numpy_dtype(tensor, leaf.dtype))
    return array[()] if isinstance(leaf, np.generic) else array


def _like_tensor(leaf: Tensor, tensor: Tensor) -> Tensor:
    if is_dtensor(leaf):
        tensor = Sharding.of(leaf).wrap(tensor)
    elif type(leaf) not in PLAIN:
        return _like_subclass(leaf, tensor)
    if isinstance(leaf, nn.Parameter):
        return nn.Parameter(tensor, requires_grad=False)
    return tensor


def _like_subclass(leaf: Tensor, tensor: Tensor) -> Tensor:
    """The result has the leaf's attributes too, since a 4-bit weight means nothing without its scales."""
    result: Tensor = tensor.as_subclass(type(leaf))
    attributes: dict[str, Any] = {}
    for key, value in vars(leaf).items():
        if isinstance(value, nn.Module):  # A weight may point back at its layer, which must not be copied with it.
            attributes[key] = None
        else:
            attributes[key] = copy.deepcopy(value)
    vars(result).update(attributes)
    return result


def _like_jax(leaf: Any, tensor: Tensor) -> Any:
    jax = sys.modules["jax"]
    is_key = is_prng_key(leaf)
    leaf_dtype = np.dtype("uint32") if is_key else leaf.dtype
    # JAX may adopt the buffer that it is given, and assumes that it never changes. So it is given a copy.
    values = _to_numpy(tensor, _numpy_dtype(tensor, leaf_dtype)).copy()
    array = jax.device_put(values, leaf.sharding)
    if is_key:
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
    return array


def _numpy_dtype(tensor: Tensor, preferred: np.dtype[Any]) -> np.dtype[Any]:
    """The tensor's dtype in NumPy. If that is `preferred` by name, it also has that one's byte order."""
    if getattr(torch, preferred.name) == tensor.dtype:
        return preferred
    # NumPy knows "bfloat16" by name once JAX or ml_dtypes has been imported.
    return np.dtype(str(tensor.dtype).removeprefix("torch."))


def _to_numpy(tensor: Tensor, dtype: np.dtype[Any]) -> Any:
    if _is_ml_dtype(dtype):
        bits = tensor.view(getattr(torch, f"int{8 * dtype.itemsize}"))
        return bits.numpy(force=True).view(dtype)
    return tensor.numpy(force=True).astype(dtype, copy=False)


def read_only(leaf: Any) -> Any:
    """A NumPy array as a view that cannot be written. Anything else as it is."""
    if not isinstance(leaf, np.ndarray):
        return leaf
    view = leaf.view()
    view.flags.writeable = False
    return view


# Writing into a leaf.


def write(path: str, leaf: Any, values: Tensor) -> None:
    """Set a writable leaf's values, converting dtype and device."""
    # Inference mode is the one mode that may write both ordinary tensors and those that were made in it.
    with torch_private.inference_mode(True):
        target = as_tensor(path, leaf)
        # torch refuses to write an expanded tensor, in which all entries along a dimension are one element.
        for dim, (size, stride) in enumerate(zip(target.shape, target.stride())):
            if size > 1 and stride == 0:
                target = target.narrow(dim, 0, 1)
                values = values.narrow(dim, 0, 1)
        target.copy_(memory.castable(values, target))
        if not is_viewable(leaf):  # Then `target` is only a copy of the leaf.
            leaf[...] = _to_numpy(target, leaf.dtype)


def assign(path: str, leaf: Any, values: Tensor) -> None:
    """Like `write`, but a tensor of another shape takes that of the values."""
    if isinstance(leaf, Tensor) and local(leaf).shape != values.shape:
        with torch.inference_mode(False):
            leaf.data = leaf.new_empty(values.shape)
    write(path, leaf, values)


# Telling leaves apart.


def identity(leaf: Any) -> Hashable:
    """Equal for leaves that are tied. Immutable arrays never are: one that appears twice is a coincidence."""
    if isinstance(leaf, Tensor):
        shard = local(leaf)
        return memory.identity(shard) if is_inspectable(shard) else id(leaf)
    if isinstance(leaf, np.ndarray) and leaf.size:
        return fingerprint(leaf)
    return object()


def fingerprint(leaf: Any) -> Hashable:
    """Changes when a viewable leaf stops matching the tensor that `as_tensor` made of it."""
    if isinstance(leaf, np.ndarray):
        return leaf.ctypes.data, leaf.shape, leaf.strides, leaf.dtype
    if is_dtensor(leaf):
        return id(local(leaf))
    return memory.identity(leaf), leaf.untyped_storage().nbytes()
