"""Optimizer rules in Python."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Protocol

import torch

from rhea.native import InputError, native

_classes: dict[str, type["MatrixRule"]] = {}


class States(Protocol):
    def __getitem__(self, name: str) -> torch.Tensor: ...


class MatrixBatch(Protocol):
    """Matrices of one shape that are updated together. A stack of them is [count, rows, columns]."""

    state: States
    """In fp32. `states` are for prepare() and finish(), and `whole_states` for transform() and refresh()."""
    steps: torch.Tensor
    """[count, 1, 1]: how often each matrix has been updated, counting this step."""
    names: list[str]

    def gradients(self) -> torch.Tensor:
        """This rank's parts of the unscaled and clipped gradients, as a new fp32 stack."""

    def weights(self) -> torch.Tensor:
        """Likewise."""

    def lr(self) -> torch.Tensor:
        """This step's rate, on the device."""

    def commit(self, state: torch.Tensor, value: torch.Tensor) -> None:
        """Sets a state, unless the step is skipped."""

    def sum_over_shards(self, partial: torch.Tensor) -> torch.Tensor:
        """From each rank's [count, ...], their sum over the ranks that share a matrix."""


class MatrixRule:
    """Turns the gradients of the blocks' matrices into a direction U. rhea then sets P -= lr * (weight_decay * P + U).

    `class Mine(MatrixRule, name="mine")` makes it `optimizer.name: mine`. Its annotated attributes of type bool, int,
    float or str are its options. On a GPU the stages are captured once, so they must not read a tensor's value.
    """

    states: ClassVar[Sequence[str]] = ()
    """Each is shaped like this rank's parts, and starts at zero."""
    dtype: ClassVar[torch.dtype] = torch.float32
    """In which the matrices travel between the ranks, and reach transform()."""
    default_lr: ClassVar[float] = 0.01
    default_weight_decay: ClassVar[float] = 0.01
    refresh_every = 0
    """If it is not 0, refresh() runs after the first update, and then after every so many more."""

    def __init_subclass__(cls, name: str | None = None) -> None:
        if isinstance(cls.states, str):
            raise InputError(f'states must be a sequence of names, such as ("{cls.states}",)')
        if name is None:
            return
        if name.lower() not in _classes:  # A notebook may define it again.
            native.register_rule(name.lower())
        _classes[name.lower()] = cls

    def prepare(self, batch: MatrixBatch) -> torch.Tensor:
        """On this rank's parts: from the gradients to what is to be transformed."""
        return batch.gradients()

    def transform(self, x: torch.Tensor, batch: MatrixBatch) -> torch.Tensor:
        """On whole matrices, however they are sharded."""
        return x

    def finish(self, u: torch.Tensor, batch: MatrixBatch) -> torch.Tensor:
        """On this rank's parts of the results: returns its parts of U."""
        return u

    def whole_states(self, rows: int, columns: int) -> Mapping[str, Sequence[int]]:
        """The shapes of the state that a matrix has once, on the rank that owns it."""
        return {}

    def start_state(self, batch: MatrixBatch) -> None:
        """Once, when a run starts without saved state."""

    def refresh(self, batch: MatrixBatch) -> None:
        """Between two steps, where it may wait for the device and change whole states in place."""

    def direction_norm(self, rows: int, columns: int) -> float | None:
        """For muP: how the spectral norm of U grows with the shape."""
        return None


def make_rule(name: str) -> MatrixRule:
    rule = _classes[name]()
    kind_of_rule = type(rule)
    has_period = any("refresh_every" in vars(base) for base in kind_of_rule.__mro__ if base is not MatrixRule)
    if kind_of_rule.refresh is not MatrixRule.refresh and not has_period:
        raise InputError(f"the rule {name} has a refresh(), which needs refresh_every")
    return rule
