"""Where a result goes. It appears only when it is complete, and replaces nothing but an earlier result."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from .._base import arguments, files
from .._base.errors import names
from . import _folders
from ._formats import Plan
from ._reader import Reader

# A name that ends so is meant for a file, and must not become a folder's.
_UNWRITABLE = {".distcp", ".pkl", ".h5", ".msgpack", ".ot", ".onnx", ".gguf", ".tflite", ".safetensor", ".sft"}
_UNWRITABLE |= {".npz", ".npy", ".pickle", ".zip", ".gz", ".json", *_folders.SUFFIXES}


class Output:
    """A file or a folder that is to be written. Building it makes the checks that need no source to be read."""

    def __init__(self, out: str | os.PathLike[str], overwrite: bool, sources: Iterable[Path | None]) -> None:
        self.path = Path(os.path.abspath(files.local_path(out)))
        self.is_file = self.path.suffix in _folders.SUFFIXES
        self._overwrite = arguments.flag("overwrite", overwrite)
        self._sources = [source for source in sources if source]
        # A link to a folder is written through, so that it stays a link.
        self._place = self.path if self.is_file else _real(self.path)
        if not self.is_file and self.path.suffix.lower() in _UNWRITABLE:
            raise ValueError(
                f"{self.path} is named as a kind of file that cannot be written. End it in .safetensors or .pt."
            )
        for source in self._sources:
            if self._would_displace(source):
                raise ValueError(f"Writing {self.path} would replace the source {source}. Choose another place.")
        if self._place.exists() and self._place.is_file() != self.is_file:
            kind = "a file" if self.is_file else "a folder"
            raise FileExistsError(f"{self.path} is not {kind}, so it is not replaced. Choose another place.")

    def _would_displace(self, source: Path) -> bool:
        """Whether the result would take the place of this source, or be loaded in place of it."""
        folder = source.parent if _folders.is_index(source) else source
        hides_it = _folders.is_usual(self.path) and _real(self.path.parent) == _real(folder)
        return hides_it or (self.path.exists() and folder.exists() and self.path.samefile(folder))

    def write_file(self, write: Callable[[Path], object], reader: Reader) -> None:
        self._check_may_replace([self._place], reader)
        with self._staging() as staged:
            write(staged)
            files.sync(staged)
            reader.check_unchanged()
            self._check_may_replace([self._place], reader)  # Again, because the work may have taken long.
            self._place.parent.mkdir(parents=True, exist_ok=True)
            os.replace(staged, self._place)

    def write_folder(self, plan: Plan, reader: Reader) -> None:
        """A README that the folder has is the user's own, and stays."""
        new = [name for name in plan if not (_folders.is_readme(name) and os.path.lexists(self._place / name))]
        self._earlier_result(new, reader)
        with self._staging() as staged:
            for name in new:
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                plan[name](staged / name)
                files.sync(staged / name)
            reader.check_unchanged()
            if self._place.is_dir():
                self._move_into_folder(staged, new, self._earlier_result(new, reader))
            else:
                self._place.parent.mkdir(parents=True, exist_ok=True)
                os.replace(staged, self._place)

    def _check_may_replace(self, paths: Iterable[Path], reader: Reader) -> None:
        """A source may be many files, such as shards, which are known once it is loaded."""
        replaced = list(filter(os.path.lexists, paths))
        read = {_inode(path) for path in reader.paths if path.exists()}
        lost = [path for path in replaced if path.exists() and _inode(path) in read]
        # The model in a run's own folder is its final one, and no result of ours.
        lost += [source for source in self._sources if replaced and _real(source).is_relative_to(self._place)]
        if lost:
            raise ValueError(
                f"Writing {self.path} would replace the source {lost[0]}, or files of its run. Choose another place."
            )
        if replaced and not self._overwrite:
            raise FileExistsError(f"{self.path} exists. Choose another place, or pass overwrite=True (--overwrite).")

    @contextlib.contextmanager
    def _staging(self) -> Iterator[Path]:
        """A hidden name in the nearest folder that exists, so that a failure leaves no new folder behind."""
        places = self._place.parents if self.is_file else (self._place, *self._place.parents)
        nearest = next(filter(os.path.exists, places))
        staged = files.hidden_sibling(nearest / "result", f"partial{self.path.suffix}")  # The suffix gives the format.
        try:
            yield staged
        except OSError as error:
            if error.errno is None:  # One of ours, which has its own words.
                raise
            raise OSError(f"Could not write {self.path}: {error}. Nothing was changed.") from error
        finally:
            if os.path.isfile(staged):
                staged.unlink()
            shutil.rmtree(staged, ignore_errors=True)

    def _move_into_folder(self, staged: Path, new: list[Path], old: set[Path]) -> None:
        """The old weights go first and the new ones come last, so the folder never loads as a mixture of the two."""
        aside = files.hidden_sibling(self._place / "result", "replaced")
        moves = [(self._place / name, aside / name) for name in sorted(old, key=_placing_order, reverse=True)]
        moves += [(staged / name, self._place / name) for name in sorted(new, key=_placing_order)]
        begun = []
        try:
            for origin, destination in moves:
                destination.parent.mkdir(parents=True, exist_ok=True)
                begun.append((origin, destination))
                os.replace(origin, destination)
        except BaseException:
            for origin, destination in reversed(begun):
                if not os.path.lexists(origin):
                    os.replace(destination, origin)
            shutil.rmtree(aside, ignore_errors=True)  # Not in a `finally`: if the undoing fails, the old files stay.
            raise
        shutil.rmtree(aside, ignore_errors=True)

    def _earlier_result(self, new: list[Path], reader: Reader) -> set[Path]:
        """The files that give way to these: the weights of the same name, whole or in shards, and their namesakes."""
        folder = self._place
        if not folder.is_dir():
            return set()
        weights = set()
        for name in filter(_folders.holds_tensors, new):
            whole = name.with_name(name.name.removesuffix(".index.json"))
            index = whole.with_name(f"{whole.name}.index.json")
            weights |= {path for path in (whole, index) if (folder / path).is_file()}
            if (folder / index).is_file():
                weights |= {shard.relative_to(folder) for shard in _folders.shards(folder / index)}
        replaced = weights | {name for name in new if os.path.lexists(folder / name)}
        # Another model or an optimizer's state marks a checkpoint. Without weights, a config is the user's own.
        touched = {name.parts[0] for name in replaced}
        untouched = [path for path in _folders.visible(folder) if path.name not in touched]
        foreign = [path.name for path in untouched if _folders.is_usual(path) or _folders.is_training_state(path)]
        foreign += [str(name) for name in replaced if not weights or (folder / name).is_dir()]
        if foreign:
            raise FileExistsError(
                f"{self.path} holds {names(sorted(foreign))}, as a checkpoint or the folder of another model does, "
                f"so it is not replaced. Choose another place."
            )
        self._check_may_replace([folder / name for name in replaced], reader)
        return replaced


def _placing_order(name: Path) -> tuple[bool, bool]:
    return _folders.holds_tensors(name), _folders.is_index(name) or _folders.is_usual(name)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _inode(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
