"""What a module's code can reach of the pass that a Trainer is taking through it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def handle_of(run: Callable[..., Tensor]) -> Tensor:
    """An empty tensor that carries a function. A traced graph takes it as an input, so one graph serves all blocks."""
    handle = torch.empty(0, device="cpu")
    handle.run = run
    return handle


@dataclasses.dataclass
class Sequences:
    """This rank's part of a batch. The tensors are [batch, length]."""

    tokens: Tensor
    positions: Tensor
    documents: Tensor | None
    """Where each token's document starts."""
    is_whole: bool
    """False under context parallelism, and in sampling with a cache."""
    attention: Tensor

    @classmethod
    def of(cls, batch: Any) -> "Sequences":
        attention = handle_of(lambda *arguments: batch.attend(*arguments))
        return cls(batch.tokens(), batch.positions().long(), batch.starts(), batch.is_whole(), attention)


class _Running:
    sequences: Sequences | None = None
    has_asked = False
    """Whether the module has looked at the documents."""
    is_as_written = False
    """Set while a trial runs the module without rhea's layers."""
    compiles = False
    """Set while a block runs through compiling.py."""


running = _Running()


def native_result(handle: Tensor, width: int, dtype: torch.dtype, tensors: list[Tensor], *settings: object) -> Tensor:
    """Stands for call_native() in a traced graph, and gives only its result's shape."""
    return tensors[0].new_empty(*tensors[0].shape[:-1], width, dtype=dtype).requires_grad_().clone()


def call_native(handle: Tensor, width: int, dtype: torch.dtype, tensors: list[Tensor], *settings: object) -> Tensor:
    """Calls one of rhea's layers. The result is shaped like the first tensor, with `width` as its last size."""
    if running.compiles and torch.compiler.is_dynamo_compiling():
        return native_result(handle, width, dtype, [x.contiguous() for x in tensors], *settings)
    return handle.run(tensors, *settings)
