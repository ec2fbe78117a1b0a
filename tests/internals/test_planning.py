import jax.numpy as jnp
import pytest

from emapytree._tree.leaves import as_tensor
from emapytree._update.plan import Plan

from helpers import net, run, started

pytestmark = pytest.mark.usefixtures("kernel")


def test_an_unchanged_tree_is_planned_once_and_a_skipped_step_looks_at_nothing(monkeypatch):
    ema = started(net(), update_every=3)
    monkeypatch.setattr(Plan, "__init__", None)
    run(ema, 6)
    monkeypatch.setattr(Plan, "is_valid", None)
    run(ema, 2)
    assert ema.step == 9


def test_a_jax_array_crosses_and_copies_nothing():
    for array in (jnp.ones(64), jnp.ones(64, jnp.bfloat16)):
        assert as_tensor("", array).data_ptr() == array.unsafe_buffer_pointer()
