"""The writer for metrics.enable_wandb."""

import json
import os
import sys
import uuid
import weakref
from pathlib import Path
from typing import Any

from rhea.config import from_resolved
from rhea.native import InputError


def _finish(run: Any) -> None:
    """A trainer that is closed on an exception's way out has failed too."""
    error = sys.exc_info()[1]
    has_failed = bool(error.code) if isinstance(error, SystemExit) else error is not None
    run.finish(exit_code=int(has_failed))


class WandbLog:
    """W&B's own variables, such as WANDB_PROJECT and WANDB_RUN_ID, win over what rhea would choose."""

    def __init__(self, folder: str, config: str, resumes: bool) -> None:
        try:
            import wandb
        except ImportError as missing:
            raise InputError("metrics.enable_wandb needs the package wandb. Run: pip install wandb") from missing
        note = Path(folder, "wandb_id")
        ours: dict[str, dict[str, Any]] = {
            "WANDB_DIR": {"dir": folder},
            "WANDB_RUN_ID": {"id": note.read_text() if resumes and note.exists() else uuid.uuid4().hex},
            "WANDB_RESUME": {"resume": "allow"},
        }
        chosen = {key: value for name, pair in ours.items() if not os.environ.get(name) for key, value in pair.items()}
        self.run = wandb.init(config=from_resolved(config), reinit="create_new", **chosen)
        self._finish = weakref.finalize(self, _finish, self.run)
        note.write_text(self.run.id)
        # W&B's own step cannot go back, as that of a run does when it resumes from an earlier checkpoint.
        self.run.define_metric("*", step_metric="step")

    def after_step(self) -> None:
        pass

    def on_metrics(self, line: str) -> None:
        if self._finish.alive:
            self.run.log({key: value for key, value in json.loads(line).items() if isinstance(value, int | float)})

    def on_failure(self) -> None:
        if self._finish.detach():
            self.run.finish(exit_code=1)
