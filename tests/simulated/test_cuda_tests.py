"""tests/devices/test_cuda.py, as it is, on the simulated device."""

import pytest

from test_cuda import *  # noqa: F403

pytestmark = pytest.mark.usefixtures("kernel", "machine")

del test_a_teacher_and_an_average_in_compiled_graphs  # noqa: F821  The compiler would write real CUDA code.
