"""`python -m emapytree`: `checkpoints.extract` and `checkpoints.average` from a shell."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn, TextIO

from ._base import files
from .checkpoints import _average, _extract, _side_files
from .checkpoints._output import Output
from .checkpoints._reader import Reader
from .checkpoints._series import Series


class _Parser(argparse.ArgumentParser):
    """Whose errors are one line, like all others."""

    def error(self, message: str) -> NoReturn:
        _say(f"error: {message}. See {self.prog} --help.", sys.stderr)
        self.exit(2)


def _weight(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a number. Put the sources first, as in: average a.pt b.pt --weights 0.3 0.7"
        ) from None


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("python -m emapytree", description="Averaged weights from checkpoint files.")
    commands = parser.add_subparsers(dest="command", required=True)
    text = "write the averaged weights that a checkpoint holds, under the model's own names"
    extract = commands.add_parser("extract", help=text, description=text)
    extract.add_argument("source", metavar="SOURCE", help="a .pt, .ckpt or .safetensors file, or a folder")
    text = "write the mean of the models in several checkpoints"
    average = commands.add_parser("average", help=text, description=text)
    average.add_argument("sources", nargs="+", metavar="SOURCE", help="files or folders, or the one folder of a run")
    average.add_argument(
        "--last", type=int, metavar="K", help="only the last K, by the steps that they record or are named for"
    )
    weights = average.add_mutually_exclusive_group()
    weights.add_argument("--weights", type=_weight, nargs="+", metavar="W", help="one for each source (default: equal)")
    weights.add_argument("--decay", type=float, help="weigh them, in step order, as a moving average would")
    text = "write the last source's whole checkpoint, with the mean in place of its weights"
    average.add_argument("--keep-layout", action="store_true", help=text)
    average.add_argument("--quiet", action="store_true", help="show no progress bar")
    for command in (extract, average):
        command.add_argument("-o", "--out", required=True, help="a .safetensors or .pt file, or a model folder")
        command.add_argument("--key", help="the entry, file or subfolder that is meant, if a checkpoint has several")
        command.add_argument("--raw", action="store_true", help="take the raw weights in a checkpoint of our callbacks")
        command.add_argument("--overwrite", action="store_true", help="replace an earlier result at OUT")
        command.add_argument("--trusted", action="store_true", help="allow real unpickling, which can run any code")
    return parser


def _extract_command(options: argparse.Namespace) -> str:
    output = Output(options.out, options.overwrite, [files.local_path(options.source)])
    with Reader(options.trusted) as reader:
        find = _extract.find_raw if options.raw else _extract.find
        found = find(options.source, options.key, reader)
        count = found.write(output, reader)
    facts = [found.average.layout]
    if found.average.entry:
        facts.append(f"under {found.average.entry!r}")
    if found.average.step:
        facts.append(f"step {found.average.step}")
    is_marked = options.key is None or not found.average.by_name_alone
    kind = "the raw weights" if options.raw else "an average" if is_marked else "the chosen weights"
    what = f"Found {kind} in {options.source} ({', '.join(facts)})."
    left_out = [] if output.is_file else _side_files.report(found.like)
    return " ".join([what, *left_out, f"Wrote {count} tensors to {options.out}."])


def _average_command(options: argparse.Namespace) -> str:
    series = Series(options.sources, options.out, options.key, options.trusted)
    sources, weights = series.choose(options.last, options.weights, needs_order=options.decay is not None)
    _, left_out = _average.run(
        sources,
        weights or options.decay,
        Output(options.out, options.overwrite, sources),
        options.key,
        raw=options.raw,
        keep_layout=options.keep_layout,
        trusted=options.trusted,
        progress=not options.quiet and sys.stderr.isatty(),
        distinct=options.last is not None,
    )
    shown = [str(source) for source in sources]
    if weights:
        shown = [f"{source} (weight {weight:g})" for source, weight in zip(sources, weights)]
    if len(shown) > 8:
        shown[3:-3] = ["..."]
    found = f"Found {len(sources)} to average: {', '.join(shown)}."
    return " ".join(filter(None, [found, left_out, f"Wrote their mean to {options.out}."]))


def _say(text: str, stream: TextIO) -> None:
    """Print one line. Names come from files, so what a terminal would obey or cannot show is escaped."""
    line = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in " ".join(text.splitlines()))
    encoding = stream.encoding or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding), file=stream)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    command = _extract_command if options.command == "extract" else _average_command
    # Warnings are about a result, so a refusal is printed without them.
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "emapytree")
        try:
            report = command(options)
        except (OSError, TypeError, ValueError) as error:
            _say(f"error: {error}", sys.stderr)
            return 1
        except KeyboardInterrupt:
            _say("error: Interrupted.", sys.stderr)
            return 130
    for warning in caught:
        _say(f"warning: {warning.message}", sys.stderr)
    _say(report, sys.stdout)
    return 0


if __name__ == "__main__":
    sys.exit(main())
