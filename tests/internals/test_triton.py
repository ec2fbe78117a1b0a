"""The GPU kernel in Triton's interpreter, which is chosen at import. tests/simulated runs the compiled code."""

import importlib.util

import pytest

from helpers import run_script

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def test_the_interpreted_kernel_matches_float64_and_foreach():
    assert run_script("interpret_the_gpu_kernel", TRITON_INTERPRET="1") == "." * 4
