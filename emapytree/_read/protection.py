"""Copy on write: a tensor reads memory that it must not change, and moves to a copy before its first write.

It guards the live tensors that a view or a swap shares, and the frozen weights into which a layer may merge.
torch's own lazy clone cannot serve, since anything that takes a pointer, such as compiled code, makes it copy.
"""

import copy
import functools
import inspect
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import has_torch_function

from .._base import graphs, memory, torch_private
from .._base.memory import plain
from .._tree import leaves
from .intercept import Patch

_IN_PLACE_OPERATORS = {"__setitem__"} | {
    f"__i{operator}__"
    for operator in "add sub mul truediv div floordiv mod pow and or xor lshift rshift matmul".split()  # noqa: SIM905
}
# Most of a forward pass: these neither write their arguments nor return a view of one.
_PURE = {functional.linear, functional.conv1d, functional.conv2d, functional.conv3d, functional.layer_norm, torch.addmm}


class Protected(Tensor):
    """A tensor under a `Protection`. So is every view of it, `.data` included. Other results are plain tensors."""

    _protection: "Protection"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return _traced(func, types, args, kwargs)
        if _has_other_class(types):
            return _give_way(func, args, kwargs)
        with torch_private.without_subclasses():
            if func in _PURE and "out" not in kwargs:
                return func(*args, **kwargs)
            _move_written(func, args, kwargs)
            result = func(*args, **kwargs)
            if not (torch.compiler.is_compiling() or torch_private.is_in_checked_graph(func)):
                _protect_views(result, (*args, *kwargs.values()))
            return result

    def numpy(self, *, force: bool = False) -> Any:
        array = plain(self).numpy(force=force)
        array.flags.writeable = False
        return array

    def __array__(self, dtype: Any = None) -> Any:
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._unprotected().__reduce_ex__(protocol)

    def __copy__(self) -> Any:
        return self.detach().requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._unprotected(), memo)

    def __format__(self, specification: str) -> str:
        return format(plain(self), specification)

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return repr(self._unprotected())

    def _unprotected(self) -> Tensor:
        return nn.Parameter(plain(self), self.requires_grad) if isinstance(self, nn.Parameter) else plain(self)


leaves.PLAIN.add(Protected)


class Protection:
    """Keeps one tensor's memory, `original`, from being written through that tensor or any view of it.

    It changes the tensors' class in place, and `end` changes it back. What bypasses `__torch_function__` gets past it.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.original = plain(tensor)
        self._members: dict[int, tuple[Any, type]] = {}
        self._copy: Tensor | None = None
        self.add(tensor)

    def add(self, tensor: Tensor) -> None:
        key = id(tensor)
        forget = functools.partial(_forget, weakref.ref(self), key)
        self._members[key] = weakref.ref(tensor, forget), type(tensor)
        vars(tensor)["_protection"] = self
        torch_private.mark_as_parameter(tensor, type(tensor) is nn.Parameter)
        tensor.__class__ = _protected_type(type(tensor))

    def _alive(self) -> Iterator[tuple[Tensor, type]]:
        return ((tensor, kind) for ref, kind in list(self._members.values()) if (tensor := ref()) is not None)

    def covers(self, tensor: Tensor) -> bool:
        return memory.same_storage(tensor, self.original)

    def move_to_copy(self) -> None:
        """Put all members that are on the original memory onto one copy, so that they stay views of each other."""
        with torch_private.inference_mode(self.original.is_inference()):
            self._copy = self.original.as_strided((memory.extent(self.original),), (1,)).clone()
        self._move(self.original, self._copy)

    def move_back(self, tensor: Tensor) -> bool:
        """Undo the last `move_to_copy`, if this member is still on that copy. Its values are left behind."""
        moved = self._copy
        self._copy = None
        if moved is None or not memory.same_storage(tensor, moved):
            return False
        self._move(moved, self.original)
        return True

    def _move(self, old: Tensor, new: Tensor) -> None:
        shift = (new.storage_offset() - old.storage_offset()) * old.element_size()
        with torch_private.inference_mode(self.original.is_inference()):
            for tensor, _ in self._alive():
                if memory.same_storage(tensor, old):
                    offset = tensor.storage_offset() + shift // tensor.element_size()
                    empty = new.new_empty(0, dtype=tensor.dtype)
                    tensor.data = empty.set_(new.untyped_storage(), offset, tensor.shape, tensor.stride())

    def end(self, only: Tensor | None = None) -> None:
        """Give all members, or only one, their own class back."""
        self._copy = None
        for tensor, kind in self._alive():
            if only is None or tensor is only:
                tensor.__class__ = kind
                vars(tensor).pop("_protection", None)
                if kind is nn.Parameter:
                    torch_private.mark_as_parameter(tensor, None)
                self._members.pop(id(tensor), None)


def can_protect(tensor: Any) -> bool:
    """True for dense tensors with values, unless their class already intercepts torch's functions."""
    return (
        isinstance(tensor, Tensor)
        and not torch_private.intercepts_functions(type(tensor))
        and memory.is_dense(tensor)
        and not tensor.is_meta
        and tensor.numel() > 0
    )


class _FastPath(Patch):
    """Lifts the protection while torch's own encoder runs in eval mode, where it writes no weights.

    With a subclass among its weights it would leave its fast path, which gives other values at padded positions.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        if torch.compiler.is_compiling() or module.training or has_torch_function((*args, *kwargs.values())):
            return self.call_original(*args, **kwargs)
        with torch_private.without_subclasses():
            return self.call_original(*args, **kwargs)


def keep_fast_paths(modules: Iterable[nn.Module]) -> list[Patch]:
    """Patch the encoders among these modules that have protected weights."""
    return [
        _FastPath(module, "forward")
        for module in modules
        if type(module) is nn.TransformerEncoder
        and all(type(layer) is nn.TransformerEncoderLayer for layer in module.layers)
        and any(isinstance(parameter, Protected) for parameter in module.parameters())
    ]


def _forget(protection: Any, key: int, _: Any) -> None:
    if (alive := protection()) is not None:
        alive._members.pop(key, None)


@functools.cache
def _protected_type(kind: type) -> type:
    if kind in (Tensor, nn.Parameter):
        return Protected
    return type(kind.__name__, (Protected, kind), {"unprotected_class": kind})


@torch_private.called_while_tracing
def _name(func: Any) -> str:
    return str(getattr(func, "__name__", "")).partition(".")[0]


@torch_private.called_while_tracing
def _is_collective(func: Any) -> bool:
    """A collective that only reads an argument counts too. The leaf then goes back unchanged, without a warning."""
    module = getattr(func, "__module__", None) or ""
    return module.startswith(("torch.distributed", "torch._ops.c10d"))


def _written(func: Any, args: Any, kwargs: Any) -> Any:
    """The arguments that a call may write, by torch's conventions and the few exceptions to them."""
    name = _name(func)
    if name in ("requires_grad_", "share_memory_", "detach_"):
        return ()
    has_in_place_name = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    if has_in_place_name or kwargs.get("inplace"):
        return args[:1] or tuple(kwargs.values())[:1]  # The first argument, however it was passed.
    if "batch_norm" in name or "instance_norm" in name:
        return _written_statistics(args, kwargs)
    renormalizes = kwargs.get("max_norm") is not None or "moving_avg" in name
    if renormalizes or _is_collective(func) or torch_private.declares_writes(func):
        return (*args, *kwargs.values())
    return (kwargs.get("out"),)


def _written_statistics(args: Any, kwargs: Any) -> Any:
    """The running mean and variance in a call of a normalization, if it is in training mode."""
    # `torch.nn.functional` has the statistics right after the input, and passes the mode by name.
    if kwargs.get("training") or kwargs.get("use_input_stats"):
        return (*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var"))
    if "training" in kwargs or "use_input_stats" in kwargs:
        return ()
    # The operators take `(input, weight, bias, running_mean, running_var, training, ...)`.
    if len(args) > 5 and args[5] is True:
        return args[3:5]
    return ()


def _protected(values: Any) -> list[Protected]:
    """The protected tensors among some arguments, and in lists among them."""
    flat: list[Any] = []
    for value in values:
        if isinstance(value, (list, tuple)):
            flat.extend(value)
        else:
            flat.append(value)
    return [value for value in flat if isinstance(value, Protected)]


def _move_written(func: Any, args: Any, kwargs: Any) -> None:
    """Before a call: move each protected tensor that it may write to a copy."""
    written = args if torch_private.is_asked_by_collective(func) else _written(func, args, kwargs)
    for tensor in _protected(written):
        if tensor._protection.covers(tensor):
            tensor._protection.move_to_copy()


def _has_other_class(types: Any) -> bool:
    """Whether a call also has a tensor of some other class that wants to see it."""
    return len(types) > 1 and any(kind is not Tensor and not issubclass(kind, Protected) for kind in types)


def _give_way(func: Any, args: Any, kwargs: Any) -> Any:
    """Make the call again with plain tensors in place of the protected ones, so that the other class decides."""
    with torch_private.without_subclasses():
        _move_written(func, args, kwargs)
        protected = _protected((*args, *kwargs.values()))
        plain_args, plain_kwargs = torch_private.map_instances(Protected, _as_plain, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)

    def apart(output: Tensor) -> Tensor:
        """A view of protected memory in the other class, as `weight.expand_as(x)` gives, could be written freely."""
        with torch_private.without_subclasses():
            is_exposed = any(tensor._protection.covers(output) for tensor in protected)
        return output.clone() if is_exposed else output

    return torch_private.map_instances(Tensor, apart, result)


def _as_plain(tensor: Protected) -> Tensor:
    return tensor.as_subclass(Tensor)  # Unlike `plain`, it stays in autograd's graph.


def _protect_views(result: Any, arguments: Any) -> None:
    """Put each output of a call that lies in a protected argument's memory under that argument's protection."""
    outputs = result if isinstance(result, list | tuple) else (result,)
    for output in outputs:
        if type(output) is not Tensor or not memory.is_dense(output):
            continue
        for tensor in _protected(arguments):
            if tensor._protection.covers(output):
                tensor._protection.add(output)
                break


def _traced(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """A graph may read protected parameters. It cannot protect a view of one, so it takes a copy instead."""
    # torch's Python functions pass their options on by name, but a graph has them as the caller gave them.
    by_name = {**dict(zip(_parameter_names(func), args)), **kwargs}
    if _protected(_written(func, args, by_name)):
        reason = "The averaged model writes to a tensor that it shares with the live one. Use ema.export()."
    elif _has_other_class(types):
        reason = "A tensor of another class meets one that is shared with the live model. Compile ema.export()."
    elif not all(map(torch_private.is_parameter, _protected((*args, *kwargs.values())))):
        reason = "torch cannot compile a buffer that is shared with the live model. Call ema(x), which copies it."
    else:
        with torch_private.without_subclasses():
            result = func(*args, **kwargs)
            tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
            is_first_protected = len(tensors) > 0 and isinstance(tensors[0], Protected)
            if not is_first_protected or not _may_return_view(_name(func)):
                return result
            if type(result) in (list, tuple):
                return type(result)(map(_apart, result))
            return _apart(result)
    return graphs.call_outside_graph(reason, Protected.__torch_function__, func, types, args, kwargs)


@torch_private.called_while_tracing
def _parameter_names(func: Any) -> tuple[str, ...]:
    if not inspect.isfunction(func):
        return ()
    return tuple(inspect.signature(func).parameters)


def _apart(value: Any) -> Any:
    """The compiler drops the copy again unless it is written. Such a write is lost, and spares the live tensor."""
    if isinstance(value, Tensor) and not isinstance(value, Protected):
        return value.clone()
    return value


@torch_private.called_while_tracing
def _may_return_view(name: str) -> bool:
    if name.startswith("__"):
        return name in ("__get__", "__getitem__", "__pos__")
    undeclared = "atleast_", "broadcast_", "type_as", "meshgrid", "einsum"
    return name.startswith(undeclared) or "dropout" in name or torch_private.may_alias(name)
