"""Use the feature that needs the first argument, an extra, with the other arguments hidden. Print the error."""

import importlib
import sys

extra, *hidden = sys.argv[1:]
sys.modules.update(dict.fromkeys(hidden))
try:
    if extra == "jax":
        importlib.import_module("emapytree.functional").optax_average()
    elif extra == "plot":
        importlib.import_module("emapytree.plot").schedules(lambda t: 0.9, 9)
    else:
        importlib.import_module(f"emapytree.{extra}")
except ImportError as error:
    print(error)
