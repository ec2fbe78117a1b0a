import pytest

from helpers import run_script

OPTIONAL = {"jax", "optax", "numba", "lightning", "pytorch_lightning", "transformers", "accelerate", "matplotlib"}


def test_a_torch_user_imports_no_optional_package_but_the_kernels():
    lines = run_script("modules_of_a_torch_user").splitlines()
    assert [OPTIONAL.intersection(line.split()) for line in lines] == [set(), {"numba"}]


@pytest.mark.parametrize("extra", ["lightning", "huggingface", "jax", "plot"])
def test_a_missing_framework_names_its_extra(extra):
    assert f"emapytree[{extra}]" in run_script("use_a_missing_extra", extra, *OPTIONAL)


def test_printing_an_average_imports_no_compiler():
    assert run_script("print_an_average").endswith("kernel=numba)\n) False")


def test_the_package_loads_its_core_alone_and_the_rest_on_use():
    loaded, used = run_script("modules_of_the_core").splitlines()
    later = ("posthoc", "checkpoints", "integration", "compat", "migrate", "functional")
    early = {name for name in loaded.split() if name.startswith(tuple(f"emapytree.{part}" for part in later))}
    assert early == {"emapytree.compat._unsaved"}  # That is only a name which old pickles look for.
    assert used == "True Callback"
