"""The folder that prepare_data.py writes: its token files, and what it takes to go on after a kill.

Until all parts of the work are done, everything lies in OUTPUT/.partial: the folders train and val, and for each part a
JSON file with its progress.
"""

import contextlib
import functools
import hashlib
import json
import os
import shutil
import struct
from array import array
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any

import filelock
from input_files import InputError

LEASE_SECONDS = 10.0
HEADER_BYTES = 1024
HEADERS = {2: (20240520, 1), 4: (20240801, 7)}  # Token width: magic number and version.


@dataclass
class Written:
    """How much of train or val there is."""

    tokens: int = 0
    shard: int = 0  # The number of the last file. The next two count what is in it.
    filled: int = 0
    conversations: int = 0


@dataclass
class Progress:
    """All that a part's later output depends on."""

    file: int = 0  # The next piece to read, and the input that it is in.
    piece: int = 0
    inputs: str = ""  # A digest of the names, sizes and times of those that have been opened.
    train: Written = field(default_factory=Written)
    val: Written = field(default_factory=Written)
    open_document: str | None = None  # Where it goes: to "train", to "val", or to both in "runs".
    run: list[int] = field(default_factory=list)
    remarks: dict[str, int] = field(default_factory=dict)  # How often something was left out or changed.
    stop_ids: list[int] = field(default_factory=list)  # The special tokens that have closed an answer.
    inner_ids: list[int] = field(default_factory=list)  # Those after which an answer went on.

    def count(self, remarks: dict[str, int]) -> None:
        for remark, count in remarks.items():
            self.remarks[remark] = self.remarks.get(remark, 0) + count


def with_input(digest: str, path: Path) -> str:
    status = path.stat()
    return hashlib.sha256(repr((digest, path.name, status.st_size, status.st_mtime_ns)).encode()).hexdigest()


class ShardWriter:
    """Writes llm.c's files. It goes on from `written`, which it keeps up to date, and drops whatever came later."""

    def __init__(self, folder: Path, prefix: str, width: int, shard_tokens: int, written: Written) -> None:
        self.folder, self.prefix, self.written = folder, prefix, written
        self.width, self.shard_tokens = width, shard_tokens
        self.files: dict[str, IO[bytes]] = {}
        sizes = {".bin": HEADER_BYTES + written.filled * width, ".mask": written.filled}
        sizes[".ends"] = 8 * written.conversations
        for path in folder.glob(f"{prefix}*"):
            shard = int(path.name.removeprefix(prefix).partition(".")[0])
            if shard == written.shard and written.filled:
                os.truncate(path, sizes[path.suffix])
            elif shard >= written.shard:
                path.unlink()
        if written.filled and folder.exists():
            self.file(".bin")  # Its header may count more tokens.

    def file(self, suffix: str) -> IO[bytes]:
        if suffix not in self.files:
            path = self.folder / f"{self.prefix}{self.written.shard:06}{suffix}"
            path.parent.mkdir(exist_ok=True)
            self.files[suffix] = path.open("r+b" if self.written.filled else "wb")
            if self.files[suffix].seek(0, os.SEEK_END) == 0 and suffix == ".bin":
                self.files[suffix].write(bytes(HEADER_BYTES))
        return self.files[suffix]

    def make_room(self, count: int) -> None:
        if self.written.filled and self.written.filled + count > self.shard_tokens:
            self.flush()
            self.written.shard += 1
            self.written.filled = self.written.conversations = 0

    def append(self, ids: list[int]) -> None:
        self.file(".bin").write(array("H" if self.width == 2 else "I", ids))
        self.written.tokens += len(ids)
        self.written.filled += len(ids)

    def write(self, ids: list[int]) -> None:
        while ids:
            self.make_room(1)
            room = self.shard_tokens - self.written.filled
            self.append(ids if len(ids) <= room else ids[:room])
            ids = ids[room:]

    def write_conversation(self, ids: list[int], mask: bytes) -> None:
        self.make_room(len(ids))
        self.file(".bin.mask").write(mask)
        self.file(".bin.ends").write(struct.pack("<q", self.written.filled + len(ids)))
        self.append(ids)
        self.written.conversations += 1

    def flush(self) -> None:
        """Afterwards all that `written` counts is on the disk."""
        for suffix, file in self.files.items():
            if suffix == ".bin":
                file.seek(0)
                file.write(struct.pack("<3i", *HEADERS[self.width], self.written.filled))
            file.flush()
            os.fsync(file.fileno())
            file.close()
        self.files = {}


class TokenFolder:
    """`settings` are whatever decides the tokens. Each part, and each restart of one, must have the same."""

    def __init__(self, output: Path, part: int, parts: int, settings: dict[str, Any]) -> None:
        self.output, self.partial, self.part, self.parts = output, output / ".partial", part, parts
        self.settings = json.loads(json.dumps(settings))
        for name in ("train", "val"):  # A kill may have come between moving the two.
            if (output / name).exists() and not (name == "val" and self.results()):
                raise InputError(f"{output / name} exists. Remove it, or choose another --output.")
        self.partial.mkdir(parents=True, exist_ok=True)
        # Cluster file systems may have no flock, or one that other hosts do not see. A lease is a file that its holder
        # keeps touching, and that of a killed process passes on.
        self.lock = filelock.SoftFileLease(self.partial / f"{part}.lock", lease_duration=LEASE_SECONDS)
        try:
            self.lock.acquire(timeout=1.2 * LEASE_SECONDS)
        except filelock.Timeout as error:
            raise InputError(f"another process is writing the same files in {output}") from error
        self.require_same_settings()

    def notes(self) -> dict[int, dict[str, Any]]:
        return {int(path.stem): json.loads(path.read_text()) for path in self.partial.glob("*.json")}

    def require_same_settings(self) -> None:
        for note in self.notes().values():
            if changed := [key for key, value in self.settings.items() if note["settings"].get(key) != value]:
                raise InputError(f"{self.partial} was begun with another {changed[0]}. To start anew, remove it.")

    def writer(self, name: str, width: int, shard_tokens: int, written: Written) -> ShardWriter:
        prefix = f"{self.part:05}-" if self.parts > 1 else ""
        return ShardWriter(self.partial / name, prefix, width, shard_tokens, written)

    def resume(self, files: list[Path]) -> list[Progress]:
        """The last progress, and then that at the start of its input. If that file has been mended, only the latter."""
        valid = []
        for saved in self.notes().get(self.part, {"progress": [asdict(Progress())]})["progress"]:
            digest = functools.reduce(with_input, files[: saved["file"] + (saved["piece"] > 0)], "")
            if digest == saved["inputs"]:
                valid.append(Progress(**saved | {name: Written(**saved[name]) for name in ("train", "val")}))
        if not valid:
            raise InputError(f"inputs have changed since they went into {self.partial}. To start anew, remove it.")
        return valid

    def note(self, progress: list[Progress], is_done: bool = False) -> None:
        fresh = self.partial / f"{self.part}.fresh"
        with fresh.open("w") as file:
            json.dump({"settings": self.settings, "progress": list(map(asdict, progress)), "is_done": is_done}, file)
            file.flush()
            os.fsync(file.fileno())
        fresh.replace(fresh.with_suffix(".json"))

    def results(self) -> list[dict[str, Any]]:
        """Each part's last progress, once all are done."""
        done = [note["progress"][0] for note in self.notes().values() if note["is_done"]]
        return done if len(done) == self.parts else []

    def publish(self) -> None:
        self.require_same_settings()
        for name in ("val", "train"):
            with contextlib.suppress(FileNotFoundError):  # Two parts may end at the same moment.
                (self.partial / name).rename(self.output / name)
        shutil.rmtree(self.partial, ignore_errors=True)

    def close(self) -> None:
        """Gives up the lock, and removes work that is not worth going on from."""
        if self.parts == 1 and not any(note["progress"][0]["train"]["tokens"] for note in self.notes().values()):
            shutil.rmtree(self.partial, ignore_errors=True)
        self.lock.release()
