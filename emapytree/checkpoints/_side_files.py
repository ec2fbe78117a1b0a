"""Which files beside a model's weights its loader needs. No other file goes into a result, which people publish."""

import os
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PureWindowsPath
from typing import Any

from . import _folders

# Only these are searched for the names of further files. A vocabulary would name any file that is called as a word.
_CONFIGS = """
    config.json adapter_config.json generation_config.json tokenizer_config.json *processor_config.json *processor.json
    audio_tokenizer_config.json open_clip_config.json modules.json sentence_*_config.json
    config_sentence_transformers.json
""".split()  # noqa: SIM905
_TOKENIZERS = """
    tokenizer.json tokenizer.model* *.tokenizer special_tokens_map.json added_tokens.json vocab.* vocab-???.json
    *_vocab.json merges.txt dict.txt bpe.codes spiece.model sentencepiece*.model spm*.model tiktoken.model *.spm
    *.tiktoken tekken.json normalizer.json emoji.json byte_maps.json word_shape.json word_pronunciation.json *.jinja
    chat_template.json
""".split()  # noqa: SIM905
_CODE = ("modeling_*.py", "configuration_*.py", "tokenization_*.py", "processing_*.py", "image_processing_*.py")
_SUBFOLDERS = ("tokenizer", "*_tokenizer", "additional_chat_templates")
# A config may record the run too. What a setting such as train_file or log_dir names is not for the loader.
_OF_THE_RUN = re.compile(
    r"(^|_)(train(ing)?|val(id|idation)?|dev|eval|test|data(set)?|corpus|manifest|predictions?|results?|metrics?|scores?"
    r"|log(s|ging)?|output|name_or|id2label)($|_(?!.*(stats|norm)))"
)
_CLASS = re.compile(r"\.[A-Z]\w*$")
_RELATIVE_IMPORT = re.compile(r"^[ \t]*from \.([\w.]*) import (.*)", re.MULTILINE)


def needed(weights: Path) -> set[Path]:
    """The configs, tokenizers, processors and code beside these weights, and the files that those name."""
    pending = list(_allowed(weights.parent))
    found = set()
    while pending:
        path = pending.pop()
        if path in found or path == weights:
            continue
        found.add(path)
        if path.is_dir():
            pending += _allowed(path)
        elif path.suffix == ".py":
            pending += _imported(path)
        elif _matches(path, *_CONFIGS):
            pending += _named(path)
    return {path for path in found if path.is_file()}


def report(weights: Path | None, outer_folders: Iterable[Path] = ()) -> list[str]:
    """Sentences that name what is copied from beside these weights, and what is not, there and on the way to them."""
    if weights is None:
        return []
    copied = needed(weights)
    listed = ", ".join(sorted(repr(path.relative_to(weights.parent).as_posix()) for path in copied))
    sentences = [f"Copied {listed}."] if copied else []
    taken = {weights, *copied, *(_folders.shards(weights) if _folders.is_index(weights) else ())}
    taken |= {parent for path in taken for parent in path.parents}
    for folder in dict.fromkeys([*outer_folders, weights.parent]):
        if left := [repr(path.name) for path in _folders.visible(folder) if path not in taken]:
            sentences.append(f"Left behind in {folder}: {', '.join(left)}.")
    return sentences


def _matches(path: Path, *patterns: str) -> bool:
    return any(fnmatchcase(path.name, pattern) for pattern in patterns)


def _allowed(folder: Path) -> Iterator[Path]:
    # These describe the model only where nothing else does. Otherwise they are the settings of the run.
    others = () if any(folder.glob("*config.json")) else ("config.yaml", "config.yml", "params.json")
    for path in _folders.visible(folder):
        patterns = _SUBFOLDERS if path.is_dir() else (*_CONFIGS, *_TOKENIZERS, *_CODE, *others)
        if _matches(path, *patterns):
            yield path


def _named(config: Path) -> Iterator[Path]:
    """What a config names within its own folder: files, subfolders, and the modules of classes such as net.Model."""
    folder = config.parent
    held = {path.name for path in _folders.visible(folder)}
    for text in _texts(_folders.parse_json(config)):
        parts = PureWindowsPath(_CLASS.sub(".py", text)).parts
        if not parts or parts[0] not in held or ".." in parts or not os.path.exists(path := folder.joinpath(*parts)):
            continue
        is_a_model = len(parts) == 1 and _folders.is_usual(path)
        if not (is_a_model or _folders.is_readme(path) or _folders.is_training_state(path, surely=True)):
            yield path
        if config.name == "modules.json" and (module := _folders.usual_weights(path)):
            yield module  # Sentence Transformers keeps each further layer in a subfolder.


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [item for key, item in value.items() if not _OF_THE_RUN.search(key)]
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield value


def _imported(code: Path) -> Iterator[Path]:
    for module, members in _RELATIVE_IMPORT.findall(code.read_text("utf-8-sig", errors="replace")):
        for name in [module] if module else re.findall(r"\w+", members):
            path = code.parent / f"{name.strip('.').replace('.', '/')}.py"
            if path.is_file():
                yield path
