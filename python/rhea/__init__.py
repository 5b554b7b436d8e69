"""rhea's trainer, models, optimizer rules and checkpoints, from Python."""

from pathlib import Path

from rhea import ops
from rhea.checkpoint import Checkpoint, load_checkpoint
from rhea.model import Model
from rhea.native import Error, InputError, native
from rhea.rules import MatrixBatch, MatrixRule
from rhea.trainer import Callback, Trainer

__all__ = [
    "Callback",
    "Checkpoint",
    "Error",
    "InputError",
    "MatrixBatch",
    "MatrixRule",
    "Model",
    "Trainer",
    "load_checkpoint",
    "ops",
]
__version__: str = native.version

prefix = Path(__file__).parent
"""For CMAKE_PREFIX_PATH, to build a C++ plugin against this package."""

configs = prefix / "share" / "rhea" / "train_configs"
"""The folder of the shipped configs."""
