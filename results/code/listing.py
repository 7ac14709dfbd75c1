"""Listing a frozen source: its files, which of them are papers, and which names its scripts mention."""

from __future__ import annotations

import hashlib
import os
import re
import stat
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from labq.errors import BadInput
from labq.model.code import ALIAS, Listing
from labq.model.digests import digest_of_file
from results.rundir import RunDir

PAPER_RECORD = "labq-paper.json"  # in the folder that `labq paper` fills
PLOTTED_COLUMNS = ("low", "high", "n", "n_planned")  # the last ones of a figure's CSV file
_SCANNED_BYTES = 256 * 1024

_PICTURES = (".pdf", ".png", ".jpg", ".jpeg", ".gif", ".svg", ".eps")
_DOCUMENTS = (*_PICTURES, ".md", ".rst", ".tex", ".bib", ".bst", ".sty", ".cls", ".ipynb", ".docx", ".pptx", ".odt")
_GENERATED = (".csv", ".json")
_BESIDE_TEX = re.compile(r"\.(aux|bbl|blg|log|out|toc|fls|fdb_latexmk|synctex\.gz)$")
_NOTE = re.compile(r"(readme|notes?|todo|licen[cs]e|changelog|authors)(([-_].*)?\.txt)?", re.IGNORECASE)
_NOTE_FOLDERS = {"doc", "docs", "notes", "paper"}
_DATA_FOLDERS = {"assets", "corpus", "data", "dataset", "datasets", "input", "inputs", "prompts", "templates"}
_YAML = (".yaml", ".yml")
_SCANNED = (".py", ".sh", ".bash", ".c", ".cc", ".cpp", ".cu", ".jl", ".r", ".lua", ".json", ".toml", ".xml", *_YAML)

_TOP_KEY = re.compile(r"^[\"']?([\w-]+)[\"']?[ \t]*:", re.MULTILINE)
_COMMENT = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_WORD = re.compile(r"[\w.-]+")
_QUOTED_WORD = re.compile(r"(?<![\w.-])[\w.-]+(?=[\"'/])")


def source_digest(files: Mapping[str, str]) -> str:
    """Of their places and content, in the order in which they were frozen."""
    return hashlib.sha256(os.fsencode("".join(f"{place}\0{it}\0" for place, it in files.items()))).hexdigest()[:12]


def file_content(mode: int, sha256: str) -> str:
    return f"{'program' if mode & stat.S_IXUSR else 'file'} {sha256}"


def content_of(path: Path) -> str:
    return file_content(path.stat().st_mode, digest_of_file(path))


def list_source(
    path_of: Callable[[str], Path], files: dict[str, str], config: str | None, config_keys: Collection[str] = ()
) -> Listing:
    """`config` is the place of the submitted one. Another is known by having only `config_keys` at its top."""
    generated = tuple(place.removesuffix(PAPER_RECORD) for place in files if place.endswith(f"/{PAPER_RECORD}"))
    papers = {place for place in files if place == config or is_document(place, files, generated)}
    papers |= {place for place in files if _is_plotted(place, files, path_of)}
    words = {}
    for place in files:
        if place.lower().endswith(_SCANNED) and place not in papers and not place.endswith("pyproject.toml"):
            text = _COMMENT.sub("", _text(path_of(place)))
            if place.endswith(_YAML) and _is_labqs(place, set(_TOP_KEY.findall(text)), config_keys):
                papers.add(place)
            else:
                words[place] = set((_QUOTED_WORD if place.endswith(".py") else _WORD).findall(text))
    folders = {PurePosixPath(place).parent.name for place in papers}
    suffixes = (".py", ".txt", *_DOCUMENTS, *_YAML)  # also of a file that only another source has
    names = folders | {PurePosixPath(place).name for place in papers}
    mentions = {
        place: sorted(word for word in found if word in names or word.lower().endswith(suffixes))
        for place, found in words.items()
    }
    return Listing(files, frozenset(papers), {place: found for place, found in mentions.items() if found})


def is_document(place: str, files: Collection[str], generated: tuple[str, ...]) -> bool:
    *folders, name = place.lower().split("/")
    if name == PAPER_RECORD or name in ("readme", "readme.md", "readme.txt", ".gitignore"):
        return True
    if place.startswith(generated) and name.endswith(_GENERATED + _DOCUMENTS):
        return True
    if _DATA_FOLDERS.intersection(folders):
        return False
    if _NOTE.fullmatch(name):
        return True
    if _BESIDE_TEX.search(place):
        return _BESIDE_TEX.sub(".tex", place) in files
    return name.endswith(_DOCUMENTS) or (name.endswith(".txt") and bool(_NOTE_FOLDERS.intersection(folders)))


def _is_plotted(place: str, files: Collection[str], path_of: Callable[[str], Path]) -> bool:
    """Whether it holds the numbers that `labq plot` writes beside a figure."""
    stem, suffix = os.path.splitext(place)
    if suffix != ".csv" or not any(stem + it in files and is_document(stem + it, files, ()) for it in _PICTURES):
        return False
    return _text(path_of(place)).partition("\n")[0].rstrip().endswith(",".join(PLOTTED_COLUMNS))


def _is_labqs(place: str, keys: set[str], config_keys: Collection[str]) -> bool:
    if keys & {"tables", "figures", "numbers"} and ("paper" in place.lower() or "runs" in keys):
        return True
    return bool(keys & {"command", "function", "trainer", "stages"}) and keys.issubset(config_keys)


def _text(path: Path) -> str:
    with suppress(OSError), open(path, "rb") as file:
        return file.read(_SCANNED_BYTES).decode("utf-8-sig", "replace")
    return ""


def recover_listing(run: RunDir, source: str) -> Listing | None:
    """For a run that stored none, from the folder that still gives this digest."""
    with suppress(OSError, BadInput):
        info, frozen_at = run.read_info(), run.info.stat().st_mtime
        config = os.path.relpath(info.config, info.source) if info.config else None
        earlier = sorted(run.path.glob(f"src-{source}*"))
        for src in [run.src, *earlier] if info.source_digest == source else earlier:
            found = dict(_files_in(src, "", info.carried if src == run.src else ()))
            older = {place: it for place, it in found.items() if (src / place).lstat().st_mtime <= frozen_at}
            for files in (older, found):  # jobs write into src/ too
                if source_digest(files) == source:
                    return list_source(src.joinpath, files, config)
    return None


def _files_in(src: Path, folder: str, left_out: Collection[str]) -> Iterator[tuple[str, str]]:
    for name in sorted(os.listdir(src / folder)):
        path = src / (place := folder + name)
        if name in (".git", "__pycache__") or place in left_out:
            continue
        if stat.S_ISLNK(mode := path.lstat().st_mode):
            target = os.path.normpath(os.path.join(folder, os.readlink(path)))
            if target.split("/")[0] not in ("", ".."):
                yield place, ALIAS + target
        elif stat.S_ISDIR(mode):
            yield from _files_in(src, f"{place}/", left_out)
        elif stat.S_ISREG(mode):
            yield place, content_of(path)
