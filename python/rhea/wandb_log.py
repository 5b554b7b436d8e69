"""The writer for metrics.enable_wandb."""

import json
import uuid
import weakref
from pathlib import Path

from rhea.config import from_resolved
from rhea.native import InputError


class WandbLog:
    """W&B's own variables, such as WANDB_PROJECT and WANDB_MODE, apply."""

    def __init__(self, folder: str, config: str, resumes: bool) -> None:
        try:
            import wandb
        except ImportError as missing:
            raise InputError("metrics.enable_wandb needs the package wandb. Run: pip install wandb") from missing
        note = Path(folder, "wandb_id")
        if not (resumes and note.exists()):
            note.write_text(uuid.uuid4().hex)
        settings = from_resolved(config)
        self.run = wandb.init(dir=folder, config=settings, id=note.read_text(), resume="allow", reinit="create_new")
        # W&B's own step cannot go back, as that of a run does when it resumes from an earlier checkpoint.
        self.run.define_metric("*", step_metric="step")
        weakref.finalize(self, self.run.finish)

    def after_step(self) -> None:
        pass

    def on_metrics(self, line: str) -> None:
        self.run.log({key: value for key, value in json.loads(line).items() if isinstance(value, int | float)})
