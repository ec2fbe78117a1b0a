"""The private names of torch that the package uses, so that a new release of torch can break them in only one place.

tests/internals/test_torch_private.py tries each. Two kinds stand elsewhere: those of FSDP and DTensor in
`_tree/sharding/`, and `AverageModule`'s overrides of `_apply`, `_save_to_state_dict` and `_load_from_state_dict`.
"""

import collections
import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys
from torch.utils import _pytree

# Tensors.

foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm

has_storage = torch._C._has_storage
# `torch.inference_mode(flag)` without its Python frames, in which an interrupt could leave the mode switched on.
inference_mode: Any = torch._C._InferenceMode
# Under autocast, `torch.cat` refuses the half dtype that is not being cast to.
without_autocast: Any = torch._C._DisableAutocast


def version(tensor: Tensor) -> int:
    """How often the tensor has been written in place, other than through `.data`."""
    return tensor._version


def versions(tensors: Iterable[Tensor]) -> list[int]:
    return list(map(attrgetter("_version"), tensors))


def storage_id(tensor: Tensor) -> int:
    """Equal for tensors on one storage, on any device."""
    return int(tensor.untyped_storage()._cdata)


def ids_of_storages(storages: Iterable[Any]) -> Iterable[int]:
    """`storage_id`, from the storages themselves."""
    return map(attrgetter("_cdata"), storages)


def form_check(tensors: Iterable[Tensor]) -> Callable[[], bool]:
    """A quick check of whether each tensor still has the dtype, shape and strides that it has now.

    Only its True is certain. It also gives False under another mode than now, such as autocast.
    """
    distinct = {id(tensor): tensor for tensor in tensors}.values()  # The check fails if it sees one tensor twice.
    guards = torch._C._dynamo.guards.TensorGuards(*distinct, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return functools.partial(guards.check, *distinct)


# In this context, torch treats every subclass of Tensor as a plain one.
without_subclasses = torch._C.DisableTorchFunctionSubclass

# torch.compile and torch.func.

_Function = TypeVar("_Function", bound=Callable[..., Any])
_BREAKS_TAKE_A_REASON = torch.__version__ >= "2.8"

# Whether a transform of `torch.func`, such as `grad` or `vmap`, is running.
is_in_transform = torch._C._are_functorch_transforms_active


def called_while_tracing(function: _Function) -> _Function:
    """Have torch.compile call a function for real while it traces, and take the result for a constant.

    This is `torch.compiler.assume_constant_result`, which would import the compiler and so cost a second.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def graph_break(reason: str) -> None:
    """End the graph that torch.compile is tracing and say why, in the releases of torch that take a reason."""
    if _BREAKS_TAKE_A_REASON:
        torch._dynamo.graph_break(msg=reason)


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """In this context, the transforms of `torch.func` that are running do not see what is done to tensors."""
    functorch: Any = torch._C._functorch
    with contextlib.ExitStack() as stack:
        while functorch.peek_interpreter_stack() is not None:
            transform = functorch.pop_dynamic_layer_stack()
            stack.callback(functorch.push_dynamic_layer_stack, transform)
        yield


# Pytrees.

PYTREE_NODES = _pytree.SUPPORTED_NODES  # By type, how torch opens each container that is registered with it.


# Modules.

IncompatibleKeys = _IncompatibleKeys  # What `load_state_dict` returns.
# The attributes of a module that hold its tensors and children.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
LOADS_TENSORS = "_load_from_state_dict"  # The method that `load_state_dict` calls on each module, parents first.
NOT_COPIED = frozenset(["_compiled_call_impl"])  # The attribute in which `module.compile()` keeps its function.
# Where torch.compile, activation checkpointing, FSDP1 and Lightning's Fabric keep the real module.
WRAPPED_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module")
# Where a quantized layer keeps its weights, in an opaque object.
PACKED_PARAMETERS = "_packed_params"


def module_tables(module: nn.Module) -> tuple[Any, Any, Any]:
    """The parameters, buffers and children of a module itself, by name."""
    attributes = vars(module)  # A wrapper could answer `module._parameters` with those of the module inside it.
    if "_actual_script_module" in attributes:  # A traced module is a shell around a scripted one.
        attributes = vars(attributes["_actual_script_module"])
    return attributes["_parameters"], attributes["_buffers"], attributes["_modules"]


def non_persistent_names(module: nn.Module) -> set[str]:
    """The module's own set of the buffers that it does not save."""
    return module._non_persistent_buffers_set


def state_for_copies(module: Any) -> dict[str, Any]:
    """The attributes that a deep copy of a module gets."""
    try:
        state = module.__getstate__()
    except Exception:  # A parametrized module raises here, and its own `__deepcopy__` takes all its attributes.
        state = None
    return state if isinstance(state, dict) else vars(module)


def convert_own_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """What `module.to()` does, without going into the children."""
    module._apply(convert, recurse=False)


def remove_forward_hooks(module: nn.Module, unwanted: Callable[[Any], bool]) -> None:
    """Take hooks off a module without their handles, from those that run before its forward and those after."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in list(hooks.items()):
            if unwanted(hook):
                del hooks[key]


def without_state_hooks(attributes: dict[str, Any], unwanted: list[Any]) -> dict[str, Any]:
    """A module's attributes, less these of the hooks that run after `state_dict` and after `load_state_dict`."""
    result = dict(attributes)
    for table in ("_state_dict_hooks", "_load_state_dict_post_hooks"):
        result[table] = collections.OrderedDict(item for item in attributes[table].items() if item[1] not in unwanted)
    return result


def state_version(module: nn.Module) -> int:
    """The version of its class's format, which a module records in the metadata of a state dict."""
    return module._version


def with_metadata(state: dict[str, Any], metadata: dict[str, Any]) -> dict[str, Any]:
    """A state dict whose loader finds each module's metadata, by the module's name."""
    result = collections.OrderedDict(state)
    result._metadata = collections.OrderedDict(metadata)  # type: ignore[attr-defined]
    return result


# Optimizers.

# The module and the function that step an optimizer only to create its state.
DUMMY_STEP = ("torch.distributed.checkpoint.state_dict", "_init_optim_state")


def runs_step_hooks(optimizer: Any) -> bool:
    """Whether `step()` runs the hooks that are registered on this object.

    A subclass of Optimizer that has skipped its `__init__`, as wrappers do, has none of its own.
    """
    has_hooks = isinstance(optimizer, torch.optim.Optimizer) and "_optimizer_step_post_hooks" in vars(optimizer)
    return has_hooks and getattr(type(optimizer).step, "hooked", False)


# torch.distributed.

# What the pickled metadata of torch.distributed.checkpoint names, besides the records of its `metadata` module.
DCP_GLOBALS = ("torch.distributed.checkpoint.filesystem._StorageInfo", "torch.serialization._get_layout")


def process_groups(candidates: Iterable[Any]) -> list[Any]:
    """This process's groups, and any among the candidates. A destroyed group can be found only there."""
    if not torch.distributed.is_available():
        return []
    held = [value for value in candidates if issubclass(type(value), torch.distributed.ProcessGroup)]
    return [*torch.distributed.distributed_c10d._world.pg_map, *held]


def default_store() -> Any:
    """The key-value store through which the ranks found each other. Using it waits for none of them."""
    return torch.distributed.distributed_c10d._get_default_store()


# torch's C++ side, for compiled code.


def library() -> ctypes.CDLL:
    """The library through which torch's C functions and its OpenMP runtime are found."""
    if sys.platform == "win32":  # Windows does not look for a symbol in the libraries that a module depends on.
        return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "torch_cpu.dll"))
    return ctypes.CDLL(torch._C.__file__)


def handle_offset() -> int:
    """The byte at which a tensor's Python object keeps the address of the C++ tensor.

    It differs between builds, so it is found by searching a sample's object for that address.
    """
    sample = torch.empty(1, device="cpu")
    word_count = torch._C.TensorBase.__basicsize__ // 8
    words = (ctypes.c_int64 * word_count).from_address(id(sample))
    return 8 * list(words).index(sample._cdata)
