"""Modules that a pipeline can cut: something before the blocks, the blocks one after another, and something after."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from rhea.native import InputError


def _apply(part: Callable[..., Any], x: Any) -> Any:
    return part(*x) if isinstance(x, tuple) else part(x)


class Staged(nn.Module):
    """Its forward() is before_blocks(tokens), each of self.blocks, and after_blocks(), which gives the logits.

    Each hands the next a tensor, or a tuple of tensors that become its arguments.
    """

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.before_blocks(tokens)
        for block in self.blocks:
            x = _apply(block, x)
        return _apply(self.after_blocks, x)


@dataclasses.dataclass
class Stages:
    before: Callable[..., Any]
    blocks: Sequence[nn.Module]
    after: Callable[..., Any]
    takes_tuples: bool

    @classmethod
    def of(cls, module: nn.Module, blocks: Sequence[nn.Module], degree: int) -> "Stages":
        forward = None if "forward" in vars(module) else type(module).forward
        if forward is Staged.forward and list(getattr(module, "blocks", ())) == blocks:
            return cls(module.before_blocks, blocks, module.after_blocks, takes_tuples=True)
        if forward is nn.Sequential.forward and blocks and blocks[0] in (parts := list(module)):
            first, end = parts.index(blocks[0]), parts.index(blocks[0]) + len(blocks)
            if parts[first:end] == blocks and not set(blocks) & set(parts[end:]):
                return cls(nn.Sequential(*parts[:first]), blocks, nn.Sequential(*parts[end:]), takes_tuples=False)
        raise InputError(
            f"parallelism.pipeline_parallel_degree {degree} needs a module whose blocks each run once, in their order: "
            "an nn.Sequential, or a rhea.Model with before_blocks(), self.blocks and after_blocks() and no forward()"
        )

    def hand_on(self, name: str, part: Callable[..., Any]) -> Callable[..., list[Tensor]]:
        """The part, with its results as a list."""
        return functools.partial(self._run, name, part)

    def _run(self, name: str, part: Callable[..., Any], *inputs: Tensor) -> list[Tensor]:
        result = part(*inputs)
        tensors = list(result) if isinstance(result, tuple) and self.takes_tuples else [result]
        if not tensors or not all(isinstance(x, Tensor) for x in tensors) or not tensors[0].is_floating_point():
            more = ", or a tuple of tensors that starts with one" if self.takes_tuples else ""
            raise InputError(f"in a pipeline, {name} must return a floating-point tensor{more}")
        return tensors
