"""`python -m emapytree`: `checkpoints.extract` and `checkpoints.average` from a shell."""

import argparse
import glob
import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from . import checkpoints
from ._base import files, folders
from ._base.errors import names
from .checkpoints import _extract

_NUMBER = r"\d+(?:\.\d+)?(?:e[-+]?\d+)?"
_SCORES = "loss|acc|accuracy|top[15]|f1|auc|map|iou|dice|wer|cer|bleu|ppl|fid|psnr|score|reward|lr"


class _Parser(argparse.ArgumentParser):
    """Whose errors are one line, like all others."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See {self.prog} --help.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("python -m emapytree", description="Averaged weights from checkpoint files.")
    commands = parser.add_subparsers(dest="command", required=True)
    text = "write the averaged weights that a checkpoint holds, under the model's own names"
    extract = commands.add_parser("extract", help=text, description=text)
    extract.add_argument("source", metavar="SOURCE", help="a .pt, .ckpt or .safetensors file, or a folder")
    text = "write the mean of the models in several checkpoints"
    average = commands.add_parser("average", help=text, description=text)
    average.add_argument("sources", nargs="+", metavar="SOURCE", help="files or folders, or the one folder of a run")
    average.add_argument("--last", type=int, metavar="K", help="only the last K, by the step in their names")
    weights = average.add_mutually_exclusive_group()
    weights.add_argument("--weights", type=float, nargs="+", metavar="W", help="one for each source (default: equal)")
    weights.add_argument("--decay", type=float, help="weigh them, in step order, as a moving average would")
    average.add_argument("--quiet", action="store_true", help="show no progress bar")
    for command in (extract, average):
        command.add_argument("-o", "--out", required=True, help="a .safetensors or .pt file, or a model folder")
        command.add_argument("--key", help="the entry that is meant, if a checkpoint has several")
        command.add_argument("--overwrite", action="store_true", help="replace OUT if it exists")
        command.add_argument("--trusted", action="store_true", help="allow real unpickling, which can run any code")
    return parser


def _step(path: Path) -> tuple[int, ...]:
    """The numbers after "epoch" and "step" in a name, or else its whole numbers: not a score such as 0.31 or acc91."""
    name = path.stem if path.suffix in folders.SUFFIXES else path.name
    name = re.sub(r"\d+\.\d+(?:e[-+]\d+)?", " ; ", name.lower())
    # With a separator between them, as in "best_acc_900", the number may as well be the step.
    name = re.sub(rf"(?<![a-z])(?:val|m)?(?:{_SCORES})(?:=-?)?{_NUMBER}", " ; ", name)
    epochs, steps = (re.findall(rf"(?:{word})[a-z]*[-_= ]?(\d+)", name) for word in ("epoch", "step|iter"))
    if steps:
        return tuple(map(int, epochs + steps))
    return tuple(map(int, re.findall(r"\d+", name[name.index("epoch") :] if epochs else name)))


def _in_step_order(paths: list[Path]) -> list[Path]:
    """By their own names, or by those of their folders where these are what differs."""
    named = paths
    while len(paths) > 1 and len({path.name for path in named}) == 1 and named[0].name:
        named = [path.parent for path in named]
    by_step: dict[tuple[int, ...], Path] = {}
    for path, step in zip(paths, map(_step, named)):
        if not step and len(paths) > 1:
            raise ValueError(f"{path} has no step in its name, so the order is unknown. Leave it out.")
        if step in by_step:
            raise ValueError(f"{by_step[step]} and {path} have the same step in their names. Leave one out.")
        by_step[step] = path
    if len({re.sub(r"[\d.]+", "", path.name) for path in named}) > 1:
        raise ValueError(f"{names(map(str, paths))} are not named alike, so the order is unknown. Pass one series.")
    return [by_step[step] for step in sorted(by_step)]


def _sources(options: argparse.Namespace) -> list[Path]:
    paths: list[Path] = []
    for given in map(files.local_path, options.sources):  # Not every shell expands a pattern.
        paths += [given] if given.exists() else [*map(Path, sorted(glob.glob(str(given))))] or [given]
    if missing := next((path for path in paths if not path.exists()), None):
        raise FileNotFoundError(f"{missing} does not exist. Check the path.")
    out = Path(os.path.abspath(files.local_path(options.out)))
    is_run = False
    if len(paths) == 1 and paths[0].is_dir():
        inner = [path for path in sorted(paths[0].iterdir()) if _is_checkpoint(path) and path.absolute() != out]
        is_run = any(path.is_dir() for path in inner) or (bool(inner) and not folders.usual_weights(paths[0]))
        paths = inner if is_run else paths
    if options.last is not None and not 1 <= options.last <= len(paths):
        raise ValueError(f"--last is {options.last}, but must be from 1 to {len(paths)}, the number of checkpoints.")
    if is_run or options.last or options.decay is not None:
        return _in_step_order(paths)[-(options.last or len(paths)) :]
    try:  # A shell puts checkpoint-10 before checkpoint-9, and counters are taken from the last.
        return paths if options.weights else _in_step_order(paths)
    except ValueError:
        return paths


def _is_checkpoint(path: Path) -> bool:
    """One of the numbered checkpoints in the folder of a run."""
    if path.name.startswith(".") or "-of-" in path.name or not _step(path):
        return False
    if path.is_dir():
        return path.name.startswith("checkpoint") or folders.usual_weights(path) is not None
    return path.suffix in folders.SUFFIXES


def _run(options: argparse.Namespace) -> str:
    if options.command == "extract":
        found = _extract.find(options.source, key=options.key, trusted=options.trusted)
        count = _extract.write(found, options.out, options.overwrite)
        facts = [found.layout, found.entry and f"under {found.entry!r}", found.step and f"step {found.step}"]
        said = ", ".join(str(fact) for fact in facts if fact)
        return f"Found an average in {options.source} ({said}). Wrote {count} tensors to {options.out}."
    sources = _sources(options)
    checkpoints.average(
        sources,
        options.weights or options.decay,
        out=options.out,
        key=options.key,
        overwrite=options.overwrite,
        trusted=options.trusted,
        progress=not options.quiet,
    )
    shown = sources if len(sources) <= 8 else [*sources[:3], "...", *sources[-3:]]
    return f"Found {len(sources)} to average: {', '.join(map(str, shown))}. Wrote their mean to {options.out}."


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
        try:
            print(_run(options))
        except (OSError, TypeError, ValueError) as error:
            print("error:", *str(error).split(), file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            print("error: Interrupted.", file=sys.stderr)
            return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
