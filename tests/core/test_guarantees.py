"""Random sequences of calls. After each, the five guarantees are checked against a plain float64 model."""

import copy
import io
import warnings

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from emapytree import EMAPytree

from helpers import (
    Reference,
    close,
    copied,
    interrupted,
    net,
    refused,
    run,
    same,
    shift,
    started,
    without_garbage_collector,
)
from layers import X

FLOATS = st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16])
FROZEN = "3.weight"


class Run(RuleBasedStateMachine):
    """`raw` is what the model would hold in a run with no average, and `reference` what the average must be."""

    @initialize(
        dtype=st.sampled_from([torch.float32, torch.bfloat16]),
        kind=st.sampled_from(["allocated", "trainable_only", "supplied"]),
        overlap=st.booleans(),
    )
    def start(self, dtype, kind, overlap):
        torch.manual_seed(0)
        self.model, self.kind, self.overlap = net().to(dtype), kind, overlap
        self.model[3].weight.requires_grad_(False)
        self.reference, self.saved, self.view, self.memory = Reference(0.8), None, None, []
        self.ema = self.build()
        self.update()

    def build(self):
        options = {"trainable_only": self.kind == "trainable_only"}
        if self.kind == "supplied":
            options = {"ema_pytree": copy.deepcopy(self.model).float(), "coerce_dtype": True}
        return EMAPytree(self.model, schedule=0.8, overlap=self.overlap, **options)

    def train(self):
        shift({key: value for key, value in self.model.state_dict().items() if key != FROZEN})
        self.raw = copied(self.model)

    @property
    def dtype(self):
        return self.model[0].weight.dtype

    @rule()
    def update(self):
        self.train()
        self.ema.update()
        self.reference.update(self.model)

    @rule(line=st.integers(0, 120))
    def interrupt_an_update(self, line):
        self.train()
        interrupted(self.ema.update, line)
        if self.ema.step > self.reference.count:
            self.reference.update(self.model)

    @rule(line=st.integers(0, 900), cast=st.booleans())
    def swap(self, line, cast):
        def evaluate():
            with self.ema.swapped():
                close(self.model, self.reference.values, 0.01)
                self.model.train()(X.to(self.dtype))
                if cast and self.dtype.itemsize > 2:
                    self.model.bfloat16()

        interrupted(evaluate, line)

    @rule(how=st.sampled_from(["data", "parameter", "assign", "layer"]))
    def rebind(self, how):
        layer = self.model[0]
        if how == "data":
            layer.weight.data = torch.randn_like(layer.weight).T.contiguous().T
        elif how == "parameter":
            layer.bias = nn.Parameter(torch.randn_like(layer.bias))
        elif how == "assign":
            self.model.load_state_dict(copied(self.model), assign=True)
        else:
            self.model[0] = nn.Linear(3, 4).to(self.dtype)
        self.raw = copied(self.model)

    @rule(dtype=FLOATS)
    def cast(self, dtype):
        nn.ModuleList([self.model, self.ema]).to(dtype)
        self.raw = copied(self.model)
        if self.kind == "trainable_only":
            self.reference.values[FROZEN] = self.raw[FROZEN].double()

    @rule()
    def reset(self):
        self.ema.reset()
        self.reference = Reference(0.8)
        self.reference.update(self.model)
        self.reference.count = 0

    @precondition(lambda self: self.kind != "supplied")
    @rule()
    def grow(self):
        old = self.reference.values.get("extra", torch.zeros(0))
        self.model.register_buffer("extra", torch.rand(len(old) + 1).to(self.dtype))
        self.raw, self.saved = copied(self.model), None
        with refused(self.ema, ValueError, "adapt"):
            self.ema.update()
        self.ema.adapt()
        self.reference.values["extra"] = torch.cat([old, self.model.extra[-1:].double()])

    @rule()
    def take_the_view(self):
        self.view = self.ema.ema_pytree

    @rule(how=st.sampled_from(["in place", "data", "rebind"]), path=st.sampled_from(["0.bias", FROZEN]))
    def write_to_the_view(self, how, path):
        self.view = self.ema.ema_pytree
        if path == FROZEN and self.kind == "trainable_only":
            with pytest.raises(RuntimeError, match="shared with the live model"):
                self.view.load_state_dict({key: value + 1 for key, value in self.view.state_dict().items()})
            return
        leaf = self.view.get_parameter(path)
        values = torch.randint(-9, 0, leaf.shape).to(leaf.dtype) - 64
        if how == "rebind":
            leaf.data = values
        else:
            (leaf.data if how == "data" else leaf).copy_(values)
        was = self.reference.values[path]
        self.reference.values[path] = torch.where(was.to(values.dtype) == values, was, values.double())

    @precondition(lambda self: self.kind != "supplied")
    @rule(dtype=FLOATS)
    def cast_the_view_and_back(self, dtype):
        self.view = self.ema.ema_pytree
        self.view.to(dtype).to(self.dtype)

    @precondition(lambda self: self.kind != "supplied")
    @rule()
    def strip_the_view(self):
        del self.ema.ema_pytree[1]
        self.view = None
        with pytest.warns(UserWarning, match="export"):
            self.ema.state_dict()

    @rule()
    def offer_a_wrong_tree(self):
        with refused(self.ema, ValueError, "does not match|shape"):
            self.ema.update(net(5))

    @rule()
    def save(self):
        file = io.BytesIO()
        torch.save(self.ema.state_dict(), file)
        self.saved = file.getvalue(), copy.deepcopy(self.reference)

    @precondition(lambda self: self.saved)
    @rule(fresh=st.booleans())
    def load(self, fresh):
        data, reference = self.saved
        frozen, self.reference = self.reference.values[FROZEN], copy.deepcopy(reference)
        if self.kind == "trainable_only":
            self.reference.values[FROZEN] = frozen
        if fresh:
            self.let_go()
            self.ema = self.build()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "emapytree.*float64 in the checkpoint")
            self.ema.load_state_dict(torch.load(io.BytesIO(data), weights_only=True))

    @rule()
    def read_in_every_way(self):
        x, fresh = X.to(self.dtype), copy.deepcopy(self.model).eval()
        fresh.load_state_dict(self.ema.weights())
        outputs = [self.ema.export()(x)] + ([] if self.kind == "supplied" else [self.ema(x)])
        with self.ema.swapped():
            outputs.append(self.model.eval()(x))
        torch.testing.assert_close(outputs, [fresh(x)] * len(outputs), equal_nan=True)

    def let_go(self):
        memory = [StorageWeakRef(tensor.untyped_storage()) for tensor in self.ema.state_dict().values()]
        self.ema = self.view = None
        assert all(storage.expired() for storage in memory)

    @invariant()
    def training_is_untouched(self):
        same(self.model, self.raw)

    @invariant()
    def the_average_is_right_and_can_be_saved_and_resumed(self):
        # Through the state and the held view, since reading weights() would bring the plan up to date.
        state = self.ema.state_dict()
        expected = {k: v for k, v in self.reference.values.items() if k != FROZEN or self.kind != "trainable_only"}
        close({key: state["average/" + key.replace(".", "/")] for key in expected}, expected, 1e-4)
        assert state["step"] == self.reference.count
        if self.view is not None:
            close(self.view, self.reference.values, 0.01)
        self.ema.check_state_dict(state)


def test_random_sequences_of_calls(kernel):
    run(started(net()), 1)  # Importing the kernel leaves cycles of frames behind.
    with without_garbage_collector():
        run_state_machine_as_test(Run, settings=settings(max_examples=25, stateful_step_count=25))
