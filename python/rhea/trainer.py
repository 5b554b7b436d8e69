"""The training loop."""

import atexit
import contextlib
import functools
import json
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from rhea.config import from_resolved, to_native
from rhea.model import UNNAMED, BlockNames, Blueprint, register
from rhea.native import Error, InputError, native, require_nccl_settings

Metrics = dict[str, Any]
"""A step's line of metrics.jsonl. A number that is not finite is None."""

DataSource = Callable[[int, int], tuple[Any, Any]]
"""From a sample's number and its length to its tokens and their labels, of which the negative ones are ignored.

It is called on another thread. A sample must depend on its number alone, so that any rank can read any of them.
"""


class Callback:
    def after_step(self, trainer: "Trainer") -> None:
        """A step has been queued. Work that is queued now sees its weights."""

    def on_metrics(self, metrics: Metrics) -> None:
        """A logged step's metrics have reached the host, usually while the next step runs."""


class _NativeCallback:
    """Its reference to the trainer is weak, since Python cannot collect a cycle that leads through C++."""

    def __init__(self, callback: Callback, trainer: "Trainer") -> None:
        self.callback, self.trainer = callback, weakref.proxy(trainer)

    def after_step(self) -> None:
        self.callback.after_step(self.trainer)

    def on_metrics(self, line: str) -> None:
        self.callback.on_metrics(json.loads(line))

    def on_failure(self) -> None:
        """The exception itself tells the caller."""


def _read_sample(source: DataSource, sample: int, length: int) -> torch.Tensor:
    parts = [torch.as_tensor(part, device="cpu") for part in source(sample, length)]
    if [part.shape for part in parts] != [(length,)] * 2 or any(part.is_floating_point() for part in parts):
        shapes = " and ".join(f"{part.dtype} of {list(part.shape)}" for part in parts[:2])
        given = shapes if len(parts) == 2 else f"{len(parts)} values in place of that pair"
        raise InputError(f"the data source must return tokens and labels, each {length} integers, but gave {given}")
    return torch.stack([part.long() for part in parts])


@functools.cache
def _world() -> Any:
    """The ranks meet once, and then serve one trainer after another."""
    atexit.register(_world.cache_clear)
    return native.World()


class Trainer:
    """Checks the config, builds the model, and resumes if there is a checkpoint. Each rank of a job makes one.

    `config` is a file or a dict of sections, and `overrides` has keys such as "optimizer.lr". Every rank must call the
    same methods in the same order.

    `model` builds a module whose forward(tokens) gives logits, and takes the place of the config's section `model`.
    Where rhea cannot tell them, `blocks` names the lists of its blocks, and `head` its last nn.Linear.
    """

    def __init__(
        self,
        config: str | os.PathLike[str] | Mapping[str, Any],
        overrides: Mapping[str, object] | None = None,
        *,
        model: Callable[[], torch.nn.Module] | None = None,
        blocks: BlockNames = None,
        head: str | None = None,
        data: DataSource | None = None,
        callbacks: Iterable[Callback] = (),
        quiet: bool = False,
    ) -> None:
        if isinstance(model, torch.nn.Module):
            raise InputError("model= takes a function that builds the module, such as its class, and not the module")
        if model is not None:
            register(UNNAMED, Blueprint(lambda _: model(), {}, blocks, head))
        elif blocks is not None or head is not None:
            raise InputError("blocks= and head= name the parts of a model=, and there is none")
        parsed = to_native(config, overrides or {}, UNNAMED if model else None)
        require_nccl_settings()
        read = None if data is None else functools.partial(_read_sample, data)
        self._open = [native.Trainer(parsed, _world(), read, quiet)]
        self._close = weakref.finalize(self, self._open.clear)  # At the latest, before the interpreter ends.
        self._resumed_at = self.steps_taken
        for callback in callbacks:
            self._native.add(_NativeCallback(callback, self))

    @property
    def _native(self) -> Any:
        if not self._open:
            raise Error("the trainer is closed")
        return self._open[0]

    def close(self) -> None:
        """Frees the model and the run's folder. It does not save."""
        self._close()

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        try:
            if kind is None and self._open:
                self.flush()
        finally:
            self.close()

    def train(self) -> Metrics:
        """Takes the remaining steps, inside stopping_on_signals(), and returns the last metrics."""
        with self.stopping_on_signals():
            self._native.train()
        return self.metrics

    @contextlib.contextmanager
    def stopping_on_signals(self) -> Iterator[None]:
        """Ctrl-C, SIGTERM, SIGHUP and SIGUSR1 make is_done true at one step on all ranks.

        Call finish() inside the block. If a signal has come, leaving the block raises KeyboardInterrupt for Ctrl-C, and
        SystemExit for the others.
        """
        if threading.current_thread() is not threading.main_thread():  # Signals are the main thread's business.
            yield
            return
        saves, signals = self._native.saves(), native.StoppingOnSignals(self._native)
        try:
            yield
        finally:
            received = signals.end()
        if received == signal.SIGINT:
            raise KeyboardInterrupt
        if received:  # The job is being ended, so a sweep must not start its next run.
            raise SystemExit(0 if saves else 128 + received)

    def step(self) -> None:
        """Queues one step, and delivers the metrics of the one before."""
        self._native.step()

    def flush(self) -> None:
        """Waits for the queued step, and delivers its metrics."""
        self._native.flush()

    def save(self) -> None:
        self._native.save()

    def finish(self) -> None:
        """Flushes, and does the saving and exporting that the options ask for at the end."""
        self._native.finish()

    def request_stop(self) -> None:
        """Makes all ranks stop at one step. Any thread of any one rank may call it."""
        self._native.request_stop()

    def report(self, key: str, value: float) -> None:
        """From Callback.after_step: adds a value to this step's metrics."""
        self._native.report(key, value)

    def weight(self, name: str) -> torch.Tensor:
        """A copy of a parameter's whole fp32 value."""
        return self._native.weight(name)

    def gradient(self, name: str) -> torch.Tensor:
        """Likewise for the last step's gradient, before clipping. It flushes."""
        self.flush()
        if self.metrics["step"] != self.steps_taken or self.steps_taken == self._resumed_at:
            raise InputError("a gradient can be read only after a step that is logged (metrics.log_freq)")
        return self._native.scaled_gradient(name) / self.metrics["loss_scale"]

    def optimizer_state(self, name: str) -> dict[str, torch.Tensor]:
        """Whole copies of what a parameter's rule keeps for it."""
        return dict(self._native.optimizer_state(name))

    @property
    def parameter_names(self) -> list[str]:
        return list(self._native.parameter_names())

    @property
    def metrics(self) -> Metrics:
        """Of the latest logged step."""
        return dict(json.loads(self._native.metrics()))

    @property
    def config(self) -> dict[str, Any]:
        """With every option's value."""
        return from_resolved(self._native.config())

    @property
    def steps_taken(self) -> int:
        return int(self._native.steps_taken())

    @property
    def is_done(self) -> bool:
        return bool(self._native.is_done())

    @property
    def is_captured(self) -> bool:
        """Whether steps replay a CUDA graph."""
        return bool(self._native.is_captured())

    @property
    def rank(self) -> int:
        return int(self._native.rank())
