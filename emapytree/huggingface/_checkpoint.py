"""What the callbacks keep in the Trainer's checkpoint folders: each average, and the raw weights."""

import contextlib
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .. import integration
from ..integration import Callback, warn

# The file of an average. That of one rank's experts has their role before its suffix.
_AVERAGE = re.compile(r"ema(?:-(?P<name>[\w.-]+?))?(?:\.[a-z]+-\d+-of-\d+)?\.safetensors")
_STAMP = "The last MiB of the model has the CRC-32"


def file_name(callback: Callback) -> str:
    return f"ema-{callback.name}.safetensors" if callback.name else "ema.safetensors"


def has_engine(trainer: Any) -> bool:
    """Whether the Trainer resumes from files of DeepSpeed or FSDP, and not from the checkpoint's model."""
    return bool(trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)


def lacks_whole_model(trainer: Any) -> bool:
    """Under ZeRO-3 without gathering, `save_model()` writes the optimizer's own weights, which no swap reaches."""
    engine = trainer.deepspeed if trainer.is_deepspeed_enabled else None
    if engine is None or engine.zero_optimization_stage() != 3 or hasattr(trainer.model, "peft_config"):
        return False
    return not engine.zero_gather_16bit_weights_on_model_save()


def saving(trainer: Any, callbacks: Sequence[Callback]) -> contextlib.AbstractContextManager[None]:
    """Inside, the model holds the weights that the Trainer is to write."""
    return integration.saving(callbacks, raw=lacks_whole_model(trainer))


@contextlib.contextmanager
def writing(trainer: Any, callbacks: Sequence[Callback], run_folder: str) -> Iterator[None]:
    """A block in which the Trainer writes this step's checkpoint.

    Our files come first. The Trainer resumes only from a folder with its state, which it writes last, and only then
    pushes the folder and deletes older ones. So a kill leaves a checkpoint that is whole, or one that is refused.
    """
    folder = Path(run_folder) / f"checkpoint-{trainer.state.global_step}"
    writes = trainer.args.should_save
    with saving(trainer, callbacks):
        if writes:  # An earlier run may have written this folder.
            (folder / "trainer_state.json").unlink(missing_ok=True)
        integration.save_raw(callbacks, folder, write=writes)
        for callback in callbacks:
            if callback.ema is not None and callback.follows_model():
                file = integration.own_file(callback.ema, folder / file_name(callback))
                is_own = file.name != file_name(callback)  # The rank that saves for the Trainer may lack these weights.
                callback.ema.save(file, write=is_own or writes)
        yield
    if writes and (folder / integration.AVERAGED_FILE).exists():
        with (folder / integration.AVERAGED_FILE).open("a") as marker:
            marker.write(_stamp(folder))
    if writes and folder.is_dir():
        _remove_if_unused(folder)


def _stamp(folder: Path) -> str:
    """A line that ties our files to the model beside them, by the end of its last file."""
    weights = [file for file in folder.glob("*model*.safetensors") if not _AVERAGE.fullmatch(file.name)]
    if not weights:
        return ""
    last = max(weights)
    with last.open("rb") as file:
        file.seek(max(0, last.stat().st_size - 2**20))
        return f"{_STAMP} {zlib.crc32(file.read()):08x}.\n"


def _remove_if_unused(folder: Path) -> None:
    """A subclass may skip a checkpoint, and a folder of our files alone would then pass for the latest one."""
    files = list(folder.iterdir())
    of_raw_weights = (integration.RAW_FILE, integration.AVERAGED_FILE)
    if all(file.name in of_raw_weights or _AVERAGE.fullmatch(file.name) for file in files):
        for file in files:
            file.unlink()
        folder.rmdir()


def check_names(callbacks: Sequence[Callback], folder: Path) -> None:
    """Refuse a resume in which an average would be dropped, while a callback of another name starts anew."""
    matches = (_AVERAGE.fullmatch(file.name) for file in folder.iterdir())
    saved = {match["name"] for match in matches if match}
    wanted = {callback.name for callback in callbacks}
    if saved - wanted and wanted - saved:
        raise ValueError(
            f"{folder} has no average with name={(wanted - saved).pop()!r}, but one with "
            f"name={(saved - wanted).pop()!r}. Give the callback that name. To start a new average, delete that file."
        )


def load_raw(trainer: Any, folder: Path) -> None:
    """Call once the Trainer has loaded this checkpoint."""
    marker = folder / integration.AVERAGED_FILE
    if marker.exists() and _STAMP in (text := marker.read_text()) and not text.endswith(_stamp(folder)):
        raise ValueError(
            f"The model in {folder} was written later than the average and the raw weights beside it, as by a run "
            f"without the callback. To go on from that model, delete {integration.RAW_FILE}, "
            f"{integration.AVERAGED_FILE} and ema*.safetensors there."
        )
    if not has_engine(trainer):
        integration.load_raw(trainer.model, folder)


def load_average(callback: Callback, folder: Path) -> None:
    if callback.ema is None:
        return
    file = integration.own_file(callback.ema, folder / file_name(callback))
    if file.exists():
        callback.restore(file)
    else:
        warn(f"{folder} has no {file.name}, so the average starts from the loaded weights.")
        callback.ema.restart()
