"""Reads a checkpoint's tensors."""

import json
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from rhea.config import from_resolved
from rhea.native import native


class Checkpoint(Mapping[str, torch.Tensor]):
    """From names, such as "model/output.weight", to whole tensors on the CPU. Each is read when it is asked for."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._reader = native.CheckpointReader(os.fspath(path))
        self._lock = threading.Lock()  # The reader opens its files as it goes.
        manifest = json.loads(self._reader.manifest())
        self.path = Path(self._reader.folder())
        self.step: int = manifest["step"]
        self.config: dict[str, Any] = from_resolved(manifest["config"])
        self.shapes = {name: tuple(entry["shape"]) for name, entry in manifest["tensors"].items()}

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self:
            raise KeyError(name)
        with self._lock:
            return self._reader.read(name)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


def load_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Opens a step's folder, or the newest step of a run's folder. It may come from any mesh, and needs no GPU."""
    return Checkpoint(path)
