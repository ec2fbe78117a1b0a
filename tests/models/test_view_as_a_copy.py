"""Whatever runs on a deep copy that holds `weights()` runs on the view, with the same result."""

import contextlib
import copy
import io
import pickle

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from torch import nn
from torch._dynamo.testing import CompileCounter

from emapytree import EMAPytree

from helpers import copied, net, same, started
from layers import X
from zoo import ADAPTERS, ZOO, build, is_float, train

pytestmark = pytest.mark.filterwarnings("ignore:(?!emapytree)")
# Their layers merge or rescale, so those layers' weights are protected.
WRITING = {*ADAPTERS, "gradient checkpointing", "rwkv"} - {"prefix"}


@pytest.fixture(autouse=True)
def fresh_libraries():
    yield
    AcceleratorState._reset_state(True)
    torch.compiler.reset()


class Tagged(torch.Tensor):
    """Like MONAI's and torchvision's tensors, it passes its class on to what is computed from it."""


def tensors_of(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


def classes(model, run):
    return [type(tensor) for tensor in tensors_of(model).values()]


def as_python_and_numpy(model, run):
    floats = [tensor for tensor in tensors_of(model).values() if is_float(tensor) and tensor.numel()]
    return [(f"{tensor.flatten()[0]:.4f}", tensor.numpy().flags.writeable) for tensor in floats]


def another_tensor_class(model, run):
    output = run(model, lambda x: x.as_subclass(Tagged))
    return type(output), output.as_subclass(torch.Tensor)


def inference_mode(model, run):
    with torch.inference_mode():
        return run(model)


def autocast(model, run):
    with torch.autocast("cpu"):
        return run(model)


def functional_gradient(model, run):
    def loss(parameters):
        return run(lambda **inputs: torch.func.functional_call(model, parameters, (), inputs)).sum()

    return torch.func.grad(loss)(dict(model.named_parameters()))


def saved_state(model, run):
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def written_in_place(model, run):
    for tensor in filter(is_float, tensors_of(model).values()):
        tensor.data.numpy()[...] *= 0.5
    return run(model)


def compiled_whole(model, run):
    counter = CompileCounter()
    torch.compiler.reset()
    return run(torch.compile(model, backend=counter, fullgraph=True)), counter.frame_count


def exported(model, run):
    return run(lambda **inputs: torch.export.export(model, (), inputs).module()(**inputs))


def traced(model, run):
    def call(**inputs):
        return torch.jit.trace(model, example_kwarg_inputs=inputs, strict=False, check_trace=False)(**inputs)

    return run(call)


OPERATIONS = {
    "forward": lambda model, run: run(model),
    "another tensor class": another_tensor_class,
    "inference mode": inference_mode,
    "autocast": autocast,
    "a saved state": saved_state,
    "a deep copy": lambda model, run: run(copy.deepcopy(model)),
    "a pickle": lambda model, run: run(pickle.loads(pickle.dumps(model))),
}
ON_PLAIN_LEAVES = {"classes": classes, "Python and NumPy": as_python_and_numpy, "a raw write": written_in_place}
# These take seconds each, so they run on a few models.
COMPILERS = {
    "torch.compile": compiled_whole,
    "torch.export": exported,
    "torch.jit.trace": traced,
    "torch.jit.script": lambda model, run: run(torch.jit.script(model)),
    "torch.fx": lambda model, run: run(torch.fx.symbolic_trace(model)),
}
COMPILED = ["llama", "frozen padded encoder", "non-persistent buffers", "patched forward", "lstm", "weight norm"]


def assert_equal(found, expected):
    if isinstance(expected, dict):
        assert_equal(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected)
        for pair in zip(found, expected):
            assert_equal(*pair)
    elif torch.is_tensor(expected):
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    else:
        assert found == expected


@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "partly frozen"])
@pytest.mark.parametrize("name", ZOO)
@pytest.mark.slow
def test_the_view_does_what_a_copy_does(name, frozen):
    model, run = build(name, frozen=frozen)
    ema = EMAPytree(model, schedule=0.5)
    for step in range(2):
        train(model, run, step)
        ema.update()
    # A model that is built anew, since some in the zoo have closures that a deep copy would share.
    twin, _ = build(name, frozen=frozen)
    twin.load_state_dict(ema.weights())
    twin.eval().requires_grad_(False)
    view = ema.ema_model
    assert_equal(run(view), run(twin))  # The twin's caches grow here, as the model's have in training.
    before = copied(tensors_of(model))
    live_memory = {tensor.untyped_storage().data_ptr() for tensor in tensors_of(model).values() if tensor.numel()}
    assert live_memory.isdisjoint(tensor.untyped_storage().data_ptr() for tensor in tensors_of(view).values())

    operations = ({} if name in WRITING else ON_PLAIN_LEAVES) | OPERATIONS | (COMPILERS if name in COMPILED else {})
    operations["torch.func"] = functional_gradient  # Last, since some models keep its wrappers in their caches.
    compared = []
    for label, operation in operations.items():
        try:
            expected = operation(twin, run)
        except Exception:
            # The model does not support it at all. Its observers must still see on both what they have seen on one.
            with contextlib.suppress(Exception):
                operation(view, run)
            continue
        try:
            assert_equal(operation(view, run), expected)
        except Exception as error:
            raise AssertionError(f"{label} differs on the view") from error
        compared.append(label)
    assert {"forward", "inference mode", "a saved state"} <= set(compared)
    assert name != "llama" or "torch.compile" in compared
    assert name in WRITING or set(ON_PLAIN_LEAVES) <= set(compared)

    same(tensors_of(model), before)


def with_unsaved_buffer():
    model = net()
    model[0].requires_grad_(False)
    model.register_buffer("scale", torch.ones(1), persistent=False)
    model.register_forward_hook(lambda module, inputs, output: module.scale * output)
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"trainable_only": True}], ids=str)
@pytest.mark.parametrize(
    "transform", [torch.func.jacrev, torch.func.jacfwd, lambda f: torch.vmap(torch.func.jacrev(f))]
)
def test_the_first_use_may_be_inside_a_transform(transform, options, dtype):
    model = with_unsaved_buffer().to(dtype)
    ema = started(model, **options)
    x = X.to(dtype)

    def derivative(teacher):
        return transform(lambda x: teacher(x.reshape(-1, 3)).sum())(x)

    for change in (lambda: None, lambda: model.scale.mul_(2), lambda: setattr(model, "scale", model.scale + 1)):
        change()
        torch.testing.assert_close(derivative(ema), derivative(ema.export()))
        ema.update()
        torch.testing.assert_close(ema(x), ema.export()(x))


def test_the_first_use_may_be_inside_a_transform_before_any_update():
    model = with_unsaved_buffer()
    ema = EMAPytree(model)
    gradient = torch.func.grad(lambda x: ema(x).sum())(X)
    torch.testing.assert_close(gradient, torch.func.grad(lambda x: model.eval()(x).sum())(X))
    ema.update()


@pytest.mark.parametrize("first", ["the input", "the weight"])
def test_a_shared_leaf_gives_way_to_another_tensor_class(first):
    model = nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 2))
    ema = started(model, trainable_only=True)
    weight = ema.ema_model[0].weight
    x = X[:3].as_subclass(Tagged)
    output = ema(x) if first == "the input" else torch.cat([weight, x])
    expected = model(x) if first == "the input" else torch.cat([model[0].weight, x])
    assert type(output) is Tagged and torch.equal(output, expected)


def test_an_element_of_a_shared_leaf_is_formatted_as_a_number():
    model = with_unsaved_buffer()
    view = started(model, trainable_only=True).ema_model
    assert f"{view[0].bias[0]:.4f}" == f"{model[0].bias[0]:.4f}"


def test_a_swap_of_a_frozen_base_keeps_the_class_of_its_input_and_leaves_no_trace():
    model, run = build("frozen padded encoder")
    ema = started(model, trainable_only=True)
    attributes = set(vars(model.encoder))
    with ema.swapped():
        assert type(run(model.eval(), lambda x: x.as_subclass(Tagged))) is Tagged
        assert b"emapytree" not in pickle.dumps(model)
    assert set(vars(model.encoder)) == attributes


@pytest.mark.since("torch", "2.7", "cannot compile its encoder with a padding mask into one graph")
def test_a_frozen_encoder_that_is_shared_is_not_copied_and_compiles():
    model, run = build("frozen padded encoder")
    ema = started(model, trainable_only=True)
    with torch.no_grad():
        assert torch.equal(run(ema), run(ema.export()))
        found, expected = (run(torch.compile(each, backend="eager", fullgraph=True)) for each in (ema, ema.export()))
    torch.testing.assert_close(found, expected)
    weights = (each.encoder.layers[0].linear1.weight for each in (model, ema.ema_model))
    assert len({weight.data_ptr() for weight in weights}) == 1


def test_a_teacher_gives_hidden_states_after_its_student_has_installed_the_hooks_for_them():
    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=2, n_head=2)
    ema, ids = started(transformers.GPT2Model(config)), torch.arange(4)[None]
    ema(ids)
    ema.pytree(ids, output_hidden_states=True)
    ema.update()
    states = ema(ids, output_hidden_states=True).hidden_states
    assert len(states) == 3
    torch.testing.assert_close(states, ema.export()(ids, output_hidden_states=True).hidden_states)
