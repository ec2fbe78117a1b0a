import ml_dtypes
import numpy as np
import pytest
import torch

from emapytree import functional
from emapytree.schedules import Constant

from helpers import started

pytestmark = pytest.mark.usefixtures("kernel")
ARRAYS = {
    "reversed": lambda: np.arange(6.0).reshape(2, 3)[::-1, ::-1],
    "fortran": lambda: np.asfortranarray(np.arange(6, dtype="float32").reshape(2, 3)),
    "0-d": lambda: np.array(3.0),
    "big-endian": lambda: np.arange(3, dtype=">f4"),
    "float16": lambda: np.arange(3, dtype="float16"),
    "bfloat16": lambda: np.arange(3).astype(ml_dtypes.bfloat16),
    "complex": lambda: np.arange(3) * 1j,
    "field": lambda: np.zeros(3, dtype=[("flag", "u1"), ("x", "f4")])["x"],
}


@pytest.mark.parametrize("kind", ARRAYS)
def test_odd_arrays_are_averaged_viewed_and_swapped(kind):
    array = ARRAYS[kind]()
    first, ema = array.copy(), started({"x": array})
    view, state = ema.ema_pytree["x"], functional.update(functional.init(array), array)
    array += array.dtype.type(4)
    ema.update()
    assert (type(view), view.dtype) == (np.ndarray, array.dtype)
    np.testing.assert_array_equal(view, first + 2)
    with ema.swapped():
        np.testing.assert_array_equal(array, view)
    np.testing.assert_array_equal(array, first + 4)
    pure = functional.average(functional.update(state, array, schedule=Constant(0.5)))
    np.testing.assert_array_equal(pure, view, strict=True)


@pytest.mark.filterwarnings("error")
def test_read_only_arrays_and_scalars_are_averaged_but_never_written():
    def tree(value):
        return {"wide": np.broadcast_to(np.float32(value), (2, 2)), "scalar": np.float64(value), "n": np.uint32(value)}

    ema = started(tree(0))
    ema.update(tree(4))
    found = ema.ema_pytree
    assert (found["wide"].tolist(), found["scalar"], found["n"]) == ([[2, 2], [2, 2]], 2, 4)
    assert (type(found["scalar"]), type(found["n"])) == (np.float64, np.uint32)
    with pytest.raises(TypeError, match=r"'wide'.*read-only.*ema_pytree"):
        ema.copy_to()


def test_float64_keeps_its_digits_and_other_arrays_are_carried():
    tree = {
        "x": np.array([1.0]),
        "names": np.array(["a"]),
        "objects": np.array([None, {}]),
        "day": np.datetime64(1, "D"),
    }
    ema = started(tree)
    tree["x"] += 2e-12
    ema.update()
    assert ema()["x"][0] == pytest.approx(1 + 1e-12, abs=1e-15)
    assert all(ema()[key] is tree[key] for key in ("names", "objects", "day"))
    assert list(ema.weights()) == ["x"]


def test_an_array_reshaped_in_place_is_noticed():
    array = np.zeros(4)
    ema = started({"x": array})
    array.shape = (2, 2)
    with pytest.raises(ValueError, match="'x' has shape"):
        ema.update()


def test_supplied_arrays_are_the_store():
    own = np.zeros(2, "float32")
    ema = started(torch.zeros(2), ema_pytree=own)
    ema.update(torch.ones(2))
    assert own.tolist() == [0.5, 0.5]
