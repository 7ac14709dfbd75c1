"""A chunk on disk: how it gets there whole or not at all, and how to tell whether it still is.

An attempt writes its files and a receipt into a folder of its own, and commits by renaming that folder to
`chunks/<seed>`. The receipt stays there, so the first commit wins and every later one fails. Then the files are moved
to their places, which anybody may do or finish. No step needs a lock, so a frozen attempt holds nobody up.
"""

from __future__ import annotations

import errno
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import IO, NamedTuple

from labq.files import exists_now, is_out_of_reach
from labq.recording.layout import DatasetDir, read_private, write_private

_RECEIPT = "receipt.json"


class Receipt(NamedTuple):
    files: list[list[int]]  # the size and CRC-32 of each file
    spans: list[list[int]]  # in a shard, the offset and size of each frame

    @property
    def size(self) -> int:
        return sum(size for size, _ in self.files)


class ChunkStatus(NamedTuple):
    """With a receipt the chunk is whole, and with a fault it is damaged. With neither, it is missing."""

    receipt: Receipt | None = None
    fault: str | None = None


class Chunk:
    def __init__(self, dataset: DatasetDir, seed: int, n_frames: int, format: str) -> None:
        self.dataset, self.seed, self.n_frames = dataset, seed, n_frames
        self._is_tar = format == "tar"
        self._folder = dataset.chunks / str(seed)
        self._destination = dataset.shards if self._is_tar else dataset.dumps

    @property
    def keys(self) -> list[str]:
        return [f"{self.seed}-{n}" for n in range(self.n_frames)]

    def _names(self) -> list[str]:
        return [self.dataset.shard(self.seed).name] if self._is_tar else self._members()

    def _members(self) -> list[str]:
        return [f"{key}.pkl" for key in self.keys]

    def receipt(self) -> Receipt | None:
        return read_receipt(self.dataset, self.seed)

    # Writing

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """A folder for one attempt. It is gone afterwards, committed or not."""
        folder = self.dataset.staging / str(self.seed) / os.urandom(8).hex()
        for each in (self.dataset.staging, folder.parent, folder):  # without parents: a deleted dataset stays deleted
            each.mkdir(exist_ok=True)
        try:
            yield folder
        finally:
            with suppress(OSError):
                self.dataset.discard(folder)

    def write(self, folder: Path, frames: Iterable[bytes]) -> Receipt:
        """Stream the pickled frames into a staging folder, so that they survive a power cut."""
        if not self._is_tar:
            files = []
            for data, name in zip(frames, self._members()):
                with _durable(folder / name) as file:
                    file.write(data)
                files.append([len(data), zlib.crc32(data)])
            return Receipt(files, [])
        import tarfile

        path, spans = folder / self._names()[0], []
        with _durable(path) as file, tarfile.open(fileobj=file, mode="w", format=tarfile.GNU_FORMAT) as tar:
            for data, name in zip(frames, self._members()):
                member = tarfile.TarInfo(name)  # with no time and no owner
                member.size = len(data)
                spans.append([tar.offset + tarfile.BLOCKSIZE, len(data)])
                tar.addfile(member, BytesIO(data))
        return Receipt([_size_and_crc(path)], spans)

    def commit(self, folder: Path, receipt: Receipt) -> None:
        """Make a staging folder the chunk, unless another was first."""
        write_private(folder / _RECEIPT, receipt._asdict())
        _sync(folder)
        self.dataset.chunks.mkdir(exist_ok=True)
        try:
            folder.rename(self._folder)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        _sync(self.dataset.chunks)

    def settle(self) -> None:
        """Move a committed chunk's files to their places."""
        if pending := set(os.listdir(self._folder)).intersection(self._names()):
            self._destination.mkdir(exist_ok=True)
            for name in sorted(pending):
                with suppress(FileNotFoundError):  # somebody else has just moved it
                    os.replace(self._folder / name, self._destination / name)
            _sync(self._destination)

    def remove_attempts(self) -> None:
        """Once the chunk is committed, no other attempt's work is of use."""
        self.dataset.discard(self.dataset.staging / str(self.seed))

    def adopt(self, receipt: Receipt) -> None:
        """Settle a whole chunk, and give it a receipt if another tool recorded it."""
        if not exists_now(self._folder):
            with self.staging() as folder:
                self.commit(folder, receipt)
            self.remove_attempts()
        self.settle()

    def hand_over(self, folder: Path) -> None:
        """Move a settled chunk and its receipt into a new folder, from which another dataset can `take` it."""
        self._folder.rename(folder)
        for name in self._names():
            os.replace(self._destination / name, folder / name)

    def take(self, handed: Path, staging: Path) -> None:
        """Commit what `hand_over` made, unless another was first. Raises ValueError if it is not whole."""
        if not self.receipt():
            data = read_private(handed / _RECEIPT) or {}
            receipt = Receipt(data.get("files", []), data.get("spans", []))
            for name in self._names():
                if (handed / name).is_symlink():
                    raise ValueError(f"{name} is a link")
                shutil.move(str(handed / name), staging / name)
                _sync(staging / name)
            if [_size_and_crc(staging / name) for name in self._names()] != receipt.files:
                raise ValueError("the chunk does not match its receipt")
            self.commit(staging, receipt)
        self.settle()

    def drop(self) -> None:
        """Remove a damaged chunk. The receipt goes last, as only that shows the damage."""
        for name in self._names():
            (self._destination / name).unlink(missing_ok=True)
        self.dataset.discard(self._folder)

    # Checking

    def is_settled(self) -> bool:
        with suppress(FileNotFoundError):
            return exists_now(self._folder) and os.listdir(self._folder) == [_RECEIPT]
        return False

    def inspect(self, *, thorough: bool = False) -> ChunkStatus:
        """Check the chunk without changing it. Unless `thorough`, read only files newer than the receipt."""
        if not exists_now(self._folder):
            return self._inspect_foreign()
        receipt, names = self.receipt(), self._names()
        if not receipt or len(receipt.files) != len(names):
            return ChunkStatus(fault="its receipt is damaged")
        written = (self._folder / _RECEIPT).stat().st_mtime_ns
        pending = set(os.listdir(self._folder))
        for name, expected in zip(names, receipt.files):
            fault = "is missing"
            # A pending file may be moved by `settle` meanwhile, so look at its old place first.
            for folder in (self._folder, self._destination) if name in pending else (self._destination,):
                try:
                    fault = _compare(f"{folder}/{name}", expected, 0 if thorough else written)
                    break
                except FileNotFoundError:
                    continue
                except OSError as error:
                    # A file that we may not read, or whose server is away, is not thereby damaged.
                    if error.errno != errno.EIO or is_out_of_reach(folder):
                        raise
                    fault = "cannot be read"
            if fault:
                return ChunkStatus(fault=f"{self._destination.name}/{name} {fault}")
        return ChunkStatus(receipt)

    def _inspect_foreign(self) -> ChunkStatus:
        """Another tool's chunk has no receipt, so check instead that each frame is a complete pickle."""
        paths = [f"{self._destination}/{name}" for name in self._names()]
        if not all(map(os.path.exists, reversed(paths))):
            return ChunkStatus()
        if self._is_tar:
            spans = scan_shard(paths[0])
            if list(spans) != self._members():
                return ChunkStatus(fault=f"shards/{os.path.basename(paths[0])} lacks frames")
            with open(paths[0], "rb") as file:
                for name, (offset, size) in spans.items():
                    if not _is_pickle(os.pread(file.fileno(), size, offset)):
                        return ChunkStatus(fault=f"{name} in its shard is no whole pickle")
            return ChunkStatus(Receipt([_size_and_crc(paths[0])], list(spans.values())))
        files = []
        for path in paths:
            if not _is_pickle(data := Path(path).read_bytes()):
                return ChunkStatus(fault=f"dumps/{os.path.basename(path)} is no whole pickle")
            files.append([len(data), zlib.crc32(data)])
        return ChunkStatus(Receipt(files, []))


def read_receipt(dataset: DatasetDir, seed: int) -> Receipt | None:
    data = read_private(dataset.chunks / str(seed) / _RECEIPT)
    return Receipt(data["files"], data["spans"]) if data and data.keys() >= set(Receipt._fields) else None


def scan_shard(path: str | Path) -> dict[str, list[int]]:
    """The offset and size of each member, as far as the shard can be read."""
    import tarfile

    spans = {}
    with suppress(tarfile.TarError), tarfile.open(path, "r:") as tar:
        for member in tar:
            spans[member.name] = [member.offset_data, member.size]
    return spans


def _compare(path: str, expected: list[int], trusted_until_ns: int) -> str:
    try:
        info = os.stat(path)
    except FileNotFoundError:
        if not exists_now(Path(path)):
            raise
        info = os.stat(path)
    if info.st_size != expected[0]:
        return f"has {info.st_size:,} bytes instead of {expected[0]:,}"
    is_trusted = 0 < info.st_mtime_ns < trusted_until_ns
    return "" if is_trusted or _size_and_crc(path) == expected else "has changed since it was recorded"


def _size_and_crc(path: str | Path) -> list[int]:
    size = crc = 0
    with open(path, "rb", buffering=0) as file:
        while block := file.read(1 << 18):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return [size, crc]


def _is_pickle(data: bytes) -> bool:
    """Walks the opcodes, and so runs none of them."""
    import pickletools

    try:
        return max(position or 0 for _, _, position in pickletools.genops(data)) == len(data) - 1
    except (ValueError, OverflowError):
        return False


@contextmanager
def _durable(path: Path) -> Iterator[IO[bytes]]:
    with open(path, "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _sync(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some file systems do not sync folders
            os.fsync(fd)
    finally:
        os.close(fd)
