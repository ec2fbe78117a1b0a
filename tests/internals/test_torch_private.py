"""torch's private names stand in one file, and each still does what we take it to do.

Those for DTensors and FSDP stand in `_tree/sharding/`, and run in the distributed tests.
"""

import ast
import ctypes
import pkgutil
import re

import pytest
import torch
from torch import nn

from emapytree._base import torch_private

from helpers import ROOT

MAY_USE_THEM = ("torch_private.py", "dtensor.py", "fsdp1.py", "fsdp2.py", "marks.py")


def test_no_other_file_uses_a_private_name_of_torch():
    module_names = {*vars(nn.Module()), *vars(nn.Module), *dir(torch.Tensor)} - {"_call_impl"}
    for path in (ROOT / "emapytree").rglob("*.py"):
        if path.name in MAY_USE_THEM:
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and re.match(r"_[^_]", node.attr):
                owner = ast.unparse(node.value)
                assert not re.match(r"(torch|nn|Tensor|dist)\b", owner), (path, node.attr)
                assert owner in ("self", "super()") or node.attr not in module_names, (path, node.attr)
            elif isinstance(node, ast.Import | ast.ImportFrom) and re.match(
                r"(from|import) torch\b", ast.unparse(node)
            ):
                assert not re.search(r"[. ]_[a-z]", ast.unparse(node)), path


def test_the_overridden_methods_still_exist():
    assert all(hasattr(nn.Module, name) for name in ("_apply", "_save_to_state_dict", "_load_from_state_dict"))


def test_autocast_can_be_switched_off():
    with torch.autocast("cpu", torch.bfloat16), torch_private.without_autocast():
        assert torch.cat([torch.ones(1).half()] * 2).dtype == torch.float16


def test_tensors():
    tensor = torch.zeros(2)
    before = torch_private.version(tensor)
    torch_private.foreach_copy_([tensor], [torch.ones(2)])
    torch_private.foreach_lerp_([tensor], [torch.full((2,), 3.0)], 0.5)
    assert torch_private.foreach_norm([tensor], torch.inf)[0] == 2
    assert tensor.tolist() == [2, 2] and torch_private.version(tensor) > before
    assert (
        torch_private.storage_id(tensor) == torch_private.storage_id(tensor[1:]) != torch_private.storage_id(tensor + 1)
    )
    assert torch_private.has_storage(tensor) and not torch_private.has_storage(tensor.to_sparse())
    assert ctypes.c_int64.from_address(id(tensor) + torch_private.handle_offset()).value == tensor._cdata
    assert torch_private.library().aoti_torch_get_data_ptr
    with torch_private.inference_mode(True):
        assert torch.is_inference_mode_enabled() and not torch.is_grad_enabled()


def test_the_check_of_forms_takes_a_tensor_twice_and_sees_each_change():
    for change in (lambda t: t.T, lambda t: t[:1], lambda t: t[None], lambda t: t.view(torch.int32)):
        tensor = torch.zeros(2, 2)
        check = torch_private.form_check([tensor, torch.zeros(1), tensor])
        assert check()
        tensor.data = change(tensor)
        assert not check()


def test_subclasses():
    class Loud(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_, **__):
            return "intercepted"

    with torch_private.without_subclasses():
        assert torch.ones(1).as_subclass(Loud).sum() == 1


def test_optimizers():
    optimizer = torch.optim.SGD([torch.zeros(1)])
    assert torch_private.runs_step_hooks(optimizer)
    assert not torch_private.runs_step_hooks(object.__new__(torch.optim.SGD))
    assert callable(pkgutil.resolve_name(":".join(torch_private.DUMMY_STEP)))


def test_modules():
    model = nn.Sequential(nn.Linear(1, 1))
    model.register_buffer("cache", torch.ones(1), persistent=False)
    assert list(map(list, torch_private.module_tables(model))) == [[], ["cache"], ["0"]]
    assert torch_private.non_persistent_names(model) == {"cache"}
    torch_private.convert_own_tensors(model, torch.Tensor.double)
    assert (model.cache.dtype, model[0].weight.dtype) == (torch.float64, torch.float32)
    assert type(model.load_state_dict(model.state_dict())) is torch_private.IncompatibleKeys
    assert hasattr(model, torch_private.LOADS_TENSORS) and all(
        hasattr(model, name) for name in torch_private.NOT_COPIED
    )
    assert dict in torch_private.PYTREE_NODES
    assert torch_private.WRAPPED_CHILDREN[0] in torch_private.module_tables(torch.compile(model))[2]


def test_tracing():
    calls = []
    note = torch_private.called_while_tracing(lambda: bool(calls.append(0)))
    step = torch.compile(lambda x: x + note(), backend="eager", fullgraph=True)
    assert step(step(torch.ones(1))) == len(calls) == 1
    if torch.__version__ >= "2.8":
        with pytest.raises(RuntimeError, match="our reason"):
            torch.compile(lambda: torch_private.graph_break("our reason"), backend="eager", fullgraph=True)()
