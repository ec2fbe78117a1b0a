import pytest

from helpers import python

OPTIONAL = {"jax", "optax", "numba", "lightning", "pytorch_lightning", "transformers", "accelerate", "matplotlib"}


def test_a_torch_user_imports_no_optional_package_but_the_kernels():
    code = """
import sys, torch, emapytree, emapytree.functional, emapytree.migrate, emapytree.plot
print(*sys.modules)
ema = emapytree.EMAPytree(torch.nn.Linear(2, 2), update_every=1, update_after_step=0)
ema.update(), ema.update(), ema(torch.ones(2))
emapytree.functional.init(torch.ones(1))
print(*sys.modules)
"""
    assert [OPTIONAL.intersection(line.split()) for line in python(code).splitlines()] == [set(), {"numba"}]


@pytest.mark.parametrize(
    ("statement", "extra"),
    [
        ("import emapytree.lightning", "lightning"),
        ("import emapytree.huggingface", "huggingface"),
        ("from emapytree import functional; functional.optax_average()", "jax"),
        ("from emapytree import plot; plot.schedules(lambda t: 0.9, 9)", "plot"),
    ],
)
def test_a_missing_framework_names_its_extra(statement, extra):
    code = f"""
import sys
sys.modules.update(dict.fromkeys({OPTIONAL}))
try:
    {statement}
except ImportError as error:
    print(error)
"""
    assert f"emapytree[{extra}]" in python(code)


def test_printing_an_average_imports_no_compiler():
    code = """
import sys, torch, emapytree
print(torch.nn.Sequential(emapytree.EMAPytree(torch.nn.Linear(2, 2))), "numba" in sys.modules)
"""
    assert python(code).endswith("kernel=numba)\n) False")


def test_the_package_loads_its_core_alone_and_the_rest_on_use():
    code = """
import sys, emapytree
print(*sys.modules)
print(emapytree.PostHocEMA is emapytree.posthoc.PostHocEMA, emapytree.integration.Callback.__name__)
"""
    loaded, used = python(code).splitlines()
    later = ("posthoc", "checkpoints", "integration", "compat", "migrate", "functional")
    assert not [name for name in loaded.split() if name.startswith(tuple(f"emapytree.{part}" for part in later))]
    assert used == "True Callback"
