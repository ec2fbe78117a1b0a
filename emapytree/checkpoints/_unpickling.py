"""`torch.load` that runs none of a file's code, unless the caller trusts the file."""

import argparse
import datetime
import pathlib
import pickle
import re
import types
from typing import Any

import numpy as np
import torch
from torch.torch_version import TorchVersion

# Before it, a file can run code in spite of `weights_only`: CVE-2025-32434 and GHSA-63cw-57p8-fm3p.
_FIRST_SAFE_TORCH = "2.10"


class MappingRefusedError(OSError):
    """The system has no room for a mapping of a file."""


def _harmless(exact: bool) -> list[Any]:
    """What training scripts save beside their weights, and whose construction has no effect on anything else."""
    rebuilders: list[Any] = [np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0]]
    native_path = type(pathlib.Path())
    allowed: list[Any] = [argparse.Namespace, types.SimpleNamespace, range, slice, set, frozenset]
    allowed += [datetime.date, datetime.datetime, datetime.timedelta, datetime.timezone]
    allowed += [pathlib.PurePosixPath, pathlib.PureWindowsPath, native_path, TorchVersion]
    allowed += [np.ndarray, np.dtype, *rebuilders, *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdFDSU"}]
    # A class is also allowed under the name that another NumPy, Python or system wrote.
    allowed += [(f, f"numpy.{core}.multiarray.{f.__name__}") for f in rebuilders for core in ("core", "_core")]
    paths = {"PosixPath": pathlib.PurePosixPath, "WindowsPath": pathlib.PureWindowsPath}
    paths[native_path.__name__] = native_path
    allowed += [(kind, f"{module}.{name}") for name, kind in paths.items() for module in ("pathlib", "pathlib._local")]
    if not exact:
        # torch fills only plain lists and dicts, so those stand in. The builtins are default factories.
        allowed += [(_as_list, "collections.deque"), (_as_dict, "collections.defaultdict"), list, dict, int, float]
    return allowed


def _as_list(items: Any = (), limit: int | None = None) -> list[Any]:
    return list(items)


def _as_dict(factory: Any = None) -> dict[Any, Any]:
    return {}


def load(file: Any, path: pathlib.Path, trusted: bool, *, exact: bool = False, **options: Any) -> Any:
    """What `file` holds, on the CPU. Errors name `path`.

    With `exact`, the result is fit to be saved again: no container is replaced by a plainer one.
    """
    if not trusted and TorchVersion(torch.__version__) < _FIRST_SAFE_TORCH:
        raise ValueError(
            f"{path} is a pickle, and torch {torch.__version__} cannot keep one from running code. Upgrade torch to "
            f"{_FIRST_SAFE_TORCH} or later, or pass trusted=True (--trusted), but only for a file of your own."
        )
    try:
        if trusted:
            return torch.load(file, map_location="cpu", weights_only=False, **options)
        already = torch.serialization.get_safe_globals()  # Leaving the block would take these away from the user.
        with torch.serialization.safe_globals([item for item in _harmless(exact) if item not in already]):
            return torch.load(file, map_location="cpu", weights_only=True, **options)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"{path} needs code that cannot be imported ({error}). Install what wrote it.") from error
    except Exception as error:  # A damaged pickle can raise anything.
        if isinstance(error, pickle.UnpicklingError) and not trusted:
            named = re.search(r"GLOBAL (\S+)|but got <class '([^']+)'", str(error))
            raise refusal(path, (named[1] or named[2]) if named else "more than tensors") from error
        if "unable to mmap" in str(error):
            raise MappingRefusedError(
                f"{path} does not fit in memory, and cannot be mapped. Convert it to safetensors on a larger machine."
            ) from error
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise ValueError(f"{path} is damaged, or not what torch.save writes ({cause}). Restore it.") from error


def refusal(path: pathlib.Path, content: str) -> ValueError:
    return ValueError(
        f"{path} holds {content}, and unpickling that can run any code. If you trust the file, pass trusted=True "
        f"(--trusted)."
    )
