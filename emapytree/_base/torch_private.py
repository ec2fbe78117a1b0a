"""Every private name of torch that the package uses. tests/internals/test_torch_private.py tries each.

Only `Average`'s overrides of `_apply`, `_save_to_state_dict` and `_load_from_state_dict` stand elsewhere.
"""

import collections
import contextlib
import ctypes
import functools
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys
from torch.utils import _pytree

IncompatibleKeys = _IncompatibleKeys
PYTREE_NODES = _pytree.SUPPORTED_NODES

foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_norm = torch._foreach_norm
foreach_sub_ = torch._foreach_sub_

_Function = TypeVar("_Function", bound=Callable[..., Any])
_BREAKS_TAKE_A_REASON = torch.__version__ >= "2.8"
_VERSION = attrgetter("_version")
has_storage = torch._C._has_storage
is_in_transform = torch._C._are_functorch_transforms_active  # Of `torch.func`.
can_set_data = torch._has_compatible_shallow_copy_type
# In this context, torch treats every subclass of Tensor as a plain one.
without_subclasses = torch._C.DisableTorchFunctionSubclass
# `torch.inference_mode(flag)` without its Python frames, in which an interrupt could leave the mode switched on.
inference_mode: Any = torch._C._InferenceMode

# The dicts in a module's `vars` that hold its tensors and children.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
MOVES_TENSORS = "_apply"  # The method behind a module's `to()` and `share_memory()`.
# Where torch.compile, activation checkpointing, FSDP1 and Lightning's Fabric keep the real module.
WRAPPED_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module")
# The module and the function that step an optimizer only to create its state.
DUMMY_STEP = ("torch.distributed.checkpoint.state_dict", "_init_optim_state")
# Where a quantized layer keeps its weights, in an opaque object.
PACKED_PARAMETERS = "_packed_params"


def called_while_tracing(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would import the compiler: a second's work."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def version(tensor: Tensor) -> int:
    """How often the tensor has been written in place, other than through `.data`."""
    return tensor._version


def versions(tensors: Iterable[Tensor]) -> list[int]:
    return list(map(_VERSION, tensors))


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """In this context, the transforms of `torch.func` that are running do not see what is done to tensors."""
    functorch: Any = torch._C._functorch
    with contextlib.ExitStack() as stack:
        while functorch.peek_interpreter_stack() is not None:
            stack.callback(functorch.push_dynamic_layer_stack, functorch.pop_dynamic_layer_stack())
        yield


def form_check(tensors: Iterable[Tensor]) -> Callable[[], bool]:
    """True only while each has the dtype, shape and strides that it has now. A mode such as autocast gives False."""
    distinct = {id(tensor): tensor for tensor in tensors}.values()
    guards = torch._C._dynamo.guards.TensorGuards(*distinct, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return functools.partial(guards.check, *distinct)


def map_instances(kind: type, function: Callable[[Any], Any], values: Any) -> Any:
    """Nested lists, tuples and dicts, with `function` applied to each object of this class."""
    return _pytree.tree_map_only(kind, function, values)


def storage_id(tensor: Tensor) -> int:
    """Equal for tensors on one storage, on any device."""
    return int(tensor.untyped_storage()._cdata)


def mark_as_parameter(tensor: Tensor, is_parameter: bool | None) -> None:
    """Have a subclass of Tensor count as an `nn.Parameter`. False changes nothing, and None takes the mark off."""
    if is_parameter is None:
        vars(tensor).pop("_is_param", None)
    elif is_parameter:
        vars(tensor)["_is_param"] = True


def is_parameter(tensor: Tensor) -> bool:
    """`isinstance(tensor, nn.Parameter)`, of which torch.compile asks only the class."""
    return isinstance(tensor, nn.Parameter) or getattr(tensor, "_is_param", False)


def intercepts_functions(kind: type[Tensor]) -> bool:
    """Whether a tensor class has a `__torch_function__` or a `__torch_dispatch__` of its own."""
    function = getattr(kind.__torch_function__, "__func__", kind.__torch_function__)
    usual = vars(Tensor)["__torch_function__"].__func__, torch._C._disabled_torch_function_impl
    return function not in usual or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


@called_while_tracing
def declares_writes(function: Any) -> bool:
    """Whether this is an operator from `torch.ops` whose schema says that it writes an argument."""
    if isinstance(function, torch._ops.OpOverloadPacket):
        function = getattr(function, "default", None)
    return isinstance(function, torch._ops.OpOverload) and function._schema.is_mutable


def is_asked_by_collective(function: Any) -> bool:
    """Whether this call, which `__torch_function__` is handling, is a collective's look at one of its tensors.

    A collective shows itself only to the class of its input, and in older releases not at all. But before it writes
    an output, it asks whether that is complex.
    """
    if function is not Tensor.is_complex:
        return False
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    return "torch.distributed.distributed_c10d" in callers


def is_in_checked_graph(function: Any) -> bool:
    """True for the operators of a compiled graph's first run, which torch watches in a mode that rejects subclasses."""
    return isinstance(function, torch._ops.OpOverload) and torch._C._len_torch_dispatch_stack() > 0


def may_alias(name: str) -> bool:
    """False if the schemas of the operator with this name say that its results are never views of its arguments."""
    schemas = [s for s in torch._C._jit_get_schemas_for_operator(f"aten::{name}") if not s.is_mutable]
    return not schemas or any(result.alias_info for schema in schemas for result in schema.returns)


def module_tables(module: nn.Module) -> tuple[Any, Any, Any]:
    """The parameters, buffers and children of a module itself, by name."""
    state = vars(module)
    return state["_parameters"], state["_buffers"], state["_modules"]


def non_persistent_names(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def convert_own_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """What `module.to()` does, without going into the children."""
    module._apply(convert, recurse=False)


def process_groups(candidates: Iterable[Any]) -> list[Any]:
    """This process's groups, and any among the candidates. A destroyed group can be found only there."""
    if not torch.distributed.is_available():
        return []
    held = [value for value in candidates if issubclass(type(value), torch.distributed.ProcessGroup)]
    return [*torch.distributed.distributed_c10d._world.pg_map, *held]


def state_version(module: nn.Module) -> int:
    """The version of its class's format, which a module records in the metadata of a state dict."""
    return module._version


def with_metadata(state: dict[str, Any], metadata: dict[str, Any]) -> dict[str, Any]:
    """A state dict whose loader finds each module's metadata, by the module's name."""
    result = collections.OrderedDict(state)
    vars(result)["_metadata"] = collections.OrderedDict(metadata)
    return result


def runs_step_hooks(optimizer: Any) -> bool:
    """False too for a subclass of Optimizer that has skipped its `__init__`, as wrappers do."""
    has_hooks = isinstance(optimizer, torch.optim.Optimizer) and "_optimizer_step_post_hooks" in vars(optimizer)
    return has_hooks and getattr(type(optimizer).step, "hooked", False)


def graph_break(reason: str) -> None:
    """End the graph that torch.compile is tracing, and say why where torch can."""
    if _BREAKS_TAKE_A_REASON:
        torch._dynamo.graph_break(msg=reason)


def library() -> ctypes.CDLL:
    """torch's extension module, through which its C functions and its OpenMP runtime are found."""
    return ctypes.CDLL(torch._C.__file__)


def handle_offset() -> int:
    """Where a tensor's Python object keeps the address of the C++ tensor, found by looking."""
    sample = torch.empty(1, device="cpu")
    fields = (ctypes.c_int64 * (torch._C.TensorBase.__basicsize__ // 8)).from_address(id(sample))
    return 8 * list(fields).index(sample._cdata)


def default_store() -> Any:
    """The key-value store through which the ranks found each other. Using it waits for none of them."""
    return torch.distributed.distributed_c10d._get_default_store()


def local_shard(dtensor: Any) -> Tensor:
    """The very tensor inside a DTensor. `to_local()` gives a new object at each call."""
    return dtensor._local_tensor  # type: ignore[no-any-return]


def make_dtensor(shard: Tensor, mesh: Any, placements: tuple[Any, ...], shape: torch.Size) -> Tensor:
    """Unlike `DTensor.from_local`, it does not move an offloaded shard back to the accelerator."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    meta = TensorMeta(shape, torch.empty(shape, device="meta").stride(), shard.dtype)
    return DTensor(shard, DTensorSpec(mesh, placements, meta), requires_grad=False)


def is_fsdp1_parameter(tensor: Tensor) -> bool:
    """Whether this is a flat parameter, or a parameter or view that stands for a part of one."""
    with without_subclasses():
        return hasattr(tensor, "_fsdp_flattened") or hasattr(tensor._base, "_is_flat_param")


def is_fsdp1_module(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel)


def fsdp1_attributes(module: nn.Module) -> dict[str, Tensor]:
    """Without `use_orig_params`, FSDP1 turns a module's parameters into plain attributes. They are among these."""
    if vars(module).get("_fsdp_use_orig_params", True):
        return {}
    return {key: value for key, value in vars(module).items() if isinstance(value, Tensor)}


class Fsdp1Piece(NamedTuple):
    """One parameter, of which this rank has the elements from `start` to `stop`, at `offset` in its flat shard."""

    shown: list[Tensor]  # What stands in the model now, under each of its names.
    original: Tensor
    shape: torch.Size
    strides: tuple[int, ...] | None
    start: int
    stop: int
    offset: int


class Fsdp1Flat(NamedTuple):
    """The flat parameter of an FSDP1 wrapper."""

    parameter: Tensor
    shard: Tensor
    pieces: list[Fsdp1Piece]
    device: torch.device
    group: Any
    replicas: Any
    is_tensor_parallel: bool


def _fsdp1_shard(flat: Any) -> Tensor:
    return getattr(flat, "_local_shard", flat)  # type: ignore[no-any-return]  # The first forward pass sets it.


def fsdp1_flat(wrapper: Any) -> Fsdp1Flat | None:
    """None if the wrapper has no parameters of its own."""
    handle = wrapper._handle
    if handle is None:
        return None
    flat, pieces = handle.flat_param, {}
    contiguities = getattr(flat, "_contiguities", None)
    for index, (info, part) in enumerate(zip(flat._param_infos, flat._shard_param_infos)):
        start, stop = (part.intra_param_start_idx, part.intra_param_end_idx + 1) if part.in_shard else (0, 0)
        pieces[info.module, info.param_name] = Fsdp1Piece(
            [getattr(info.module, info.param_name)],
            flat._params[index] if flat._params else flat,
            flat._shapes[index],
            tuple(flat._strides[index]) if contiguities and not contiguities[index] else None,
            start,
            stop,
            part.offset_in_shard or 0,
        )
    for tied in flat._shared_param_infos:
        pieces[tied.prim_module, tied.prim_param_name].shown.append(getattr(tied.module, tied.param_name))
    groups = handle.process_group, getattr(wrapper, "_inter_node_pg", None)
    extended = any(extension is not None for extension in flat._param_extensions)
    group, replicas = groups if handle.uses_sharded_strategy else (None, groups[0])
    return Fsdp1Flat(flat, _fsdp1_shard(flat), list(pieces.values()), handle.device, group, replicas, extended)


def fsdp1_fingerprint(wrapper: Any) -> tuple[Any, ...]:
    if wrapper._handle is None:
        return ()
    flat = wrapper._handle.flat_param
    return _fsdp1_shard(flat).data_ptr(), *(parameter.requires_grad for parameter in flat._params or [flat])


def fsdp1_is_summoned(wrapper: Any) -> bool:
    return wrapper._handle is not None and wrapper._handle._training_state.name == "SUMMON_FULL_PARAMS"


def fsdp1_free_gathered(wrapper: Any) -> None:
    """After a forward pass the root keeps its gathered parameter, and would use it again."""
    from torch.distributed.utils import _free_storage

    handle = wrapper._handle
    if handle is None or not hasattr(handle.flat_param, "_full_param_padded"):
        return
    buffers = [
        getattr(handle.flat_param, name, None) for name in ("_full_param_padded", "_full_prec_full_param_padded")
    ]
    if held := [buffer for buffer in buffers if buffer is not None and buffer.untyped_storage().nbytes()]:
        with torch.inference_mode(False), torch.no_grad():
            handle.reshard(True)
        handle._prefetched = False
        for buffer in held:
            _free_storage(buffer)


def is_fsdp2_module(module: nn.Module) -> bool:
    return hasattr(type(module), "reshard") and hasattr(type(module), "_get_fsdp_state")


def fsdp2_modules() -> list[nn.Module]:
    """Every module in this process that was given to `fully_shard`. No parameter leads back to its own."""
    registry = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", ())
    return list(filter(is_fsdp2_module, registry))


def fsdp2_shards(module: Any) -> list[tuple[Tensor, Tensor]]:
    """For each parameter that an FSDP2 module manages: what stands in the model now, and the sharded one."""
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [
        (getattr(managed._module_info.module, managed._module_info.param_name), managed.sharded_param)
        for group in filter(None, groups)
        for managed in group.fsdp_params
    ]


# What the pickled metadata of torch.distributed.checkpoint names, besides the records of its `metadata` module.
DCP_GLOBALS = ("torch.distributed.checkpoint.filesystem._StorageInfo", "torch.serialization._get_layout")
