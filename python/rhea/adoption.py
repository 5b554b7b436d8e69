"""Runs a torch.nn.Module on rhea's weights. Its other half is bindings/adopted.cpp.

Each block passes through rhea for sharding and recomputation, and the forward pass ends at the head's input, so that
the full logits never exist.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from rhea.compiling import BlockCompiler
from rhea.native import InputError
from rhea.parts import find_blocks, find_head
from rhea.running import Sequences, running
from rhea.stages import Stages
from rhea.trial import MOST_TOKENS, Trial, refuse_context_parallel, refuse_head_input
from rhea.weights import ROOT, Weights, raise_misplaced

AtHead = Callable[[Tensor], Tensor]


class _ReachedHead(BaseException):
    """Ends the module's forward pass. It is no Exception, so the module's own handlers let it through."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


class _Tree:
    """A block's arguments or results, with the tensors taken out. The first of those is a floating-point one."""

    def __init__(self, value: object, what: str) -> None:
        leaves, self.structure = pytree.tree_flatten(value)
        places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self.places = sorted(places, key=lambda i: (not leaves[i].requires_grad, not leaves[i].is_floating_point()))
        if not places or not leaves[self.places[0]].is_floating_point():
            raise InputError(f"{what} no floating-point tensor, alone or in tuples, lists and dicts. See blocks=.")
        self.tensors = [leaves[i] for i in self.places]
        self.others = [None if i in places else leaf for i, leaf in enumerate(leaves)]

    def take_tensors(self) -> list[Tensor]:
        tensors, self.tensors = self.tensors, []
        return tensors

    def around(self, tensors: Sequence[Tensor]) -> Any:
        given = dict(zip(self.places, tensors, strict=True))
        return pytree.tree_unflatten([given.get(i, other) for i, other in enumerate(self.others)], self.structure)


def _mappings(arguments: Mapping[int | str, object]) -> dict[int | str, dict[Any, object]]:
    """Copies of the arguments in which a block may leave something for later ones, such as shared keys and values."""
    return {place: dict(value) for place, value in arguments.items() if isinstance(value, MutableMapping)}


class Adoption:
    """`model` is the C++ half, which is being built. `first_values` is None if the weights will be loaded."""

    def __init__(
        self,
        model: Any,
        module: nn.Module,
        blocks: Sequence[str] | None,
        head: str | None,
        first_values: Callable[[Tensor], Tensor] | None,
    ) -> None:
        self.model, self.module = model, module
        self.head_name = find_head(module, head)
        self.block_names = find_blocks(module, blocks, self.head_name)
        self.weights = Weights(model, module, self.block_names, self.head_name, self.float32_names(), first_values)
        self.settings = settings = self.weights.settings
        self.stages = Stages.of(module, list(self.weights.numbers), settings.pp) if settings.pp > 1 else None
        self.compiler = BlockCompiler() if settings.compiles_blocks else None
        self.passed: set[tuple[str, str]] = set()  # Trials, and the parts that have had them.
        self.logit_scale = 1.0
        self.trial_length = min(settings.max_length, MOST_TOKENS)
        self.changing: dict[int, str] = {}  # For each block that changes a buffer in training, its name.

        for block, index in self.weights.numbers.items():
            run = self.call_block if self.stages else self.run_block
            block.forward = functools.partial(run, index, block.forward)
        head_module = module.get_submodule(self.head_name)
        self.vocab_size, self.own_head = head_module.out_features, head_module.forward
        self.at_head: AtHead = self.stop_at_head
        head_module.forward = lambda x: self.at_head(x)

    def float32_names(self) -> Collection[str]:
        """If the module mixes dtypes, its fp32 parameters stay so."""
        dtypes = {name: parameter.dtype for name, parameter in self.module.named_parameters()}
        return {name for name in dtypes if dtypes[name] == torch.float32} if len(set(dtypes.values())) > 1 else ()

    def call_module(self, tokens: Tensor) -> Any:
        return self.module(tokens)

    # C++ calls these four, with a batch, the tensors that the part gets, and a block's number.

    def forward(self, batch: Any, inputs: list[Tensor], index: int) -> list[Tensor]:
        sequences = Sequences.of(batch)
        self.try_once("the module", self.call_module, sequences, None)
        running.has_asked = False
        hidden = self.hidden(self.call_module, sequences, [sequences.tokens])
        if self.settings.cp > 1 and not running.has_asked:  # A plan has no trials.
            refuse_context_parallel(self.settings.cp)
        return [hidden]

    def before_blocks(self, batch: Any, inputs: list[Tensor], index: int) -> list[Tensor]:
        assert self.stages
        sequences, part = Sequences.of(batch), self.stages.hand_on("before_blocks()", self.stages.before)
        self.try_once("before_blocks()", part, sequences, [sequences.tokens], ends_in_head=False)
        return list(self.run(part, sequences, [sequences.tokens]))

    def block(self, batch: Any, inputs: list[Tensor], index: int) -> list[Tensor]:
        assert self.stages
        name = f"the block {self.block_names[index]}"
        sequences, part = Sequences.of(batch), self.stages.hand_on(name, self.stages.blocks[index])
        self.try_once(name, part, sequences, inputs, ends_in_head=False)
        return list(self.run(part, sequences, inputs))

    def after_blocks(self, batch: Any, inputs: list[Tensor], index: int) -> list[Tensor]:
        assert self.stages
        sequences = Sequences.of(batch)
        self.try_once("after_blocks()", self.stages.after, sequences, inputs)
        return [self.hidden(self.stages.after, sequences, inputs)]

    def try_once(
        self,
        name: str,
        part: Callable[..., Any],
        sequences: Sequences,
        inputs: list[Tensor] | None,
        ends_in_head: bool = True,
    ) -> None:
        due = {
            "check_logits": ends_in_head,
            "check_state": True,
            "check_documents": sequences.documents is not None,
            "check_context_parallel": self.settings.cp > 1,
        }
        for check, is_due in due.items():
            if is_due and (check, name) not in self.passed and self.settings.device.type != "meta":
                self.run_trial(functools.partial(self.at_some_length, check, name, part, inputs, ends_in_head))
                self.passed.add((check, name))

    def at_some_length(self, check: str, *what: Any) -> None:
        """A module that fails on a few tokens may need its full length, as a scan in chunks does."""
        try:
            getattr(Trial(self, *what), check)()
        except (RuntimeError, AssertionError, ValueError, IndexError) as error:
            if isinstance(error, InputError) or self.passed or not self.trial_length < self.settings.max_length <= 4096:
                raise
            self.trial_length = self.settings.max_length
            getattr(Trial(self, *what), check)()

    def run_trial(self, check: Callable[[], None]) -> None:
        self.model.evaluating(check)

    @contextlib.contextmanager
    def as_written(self, at_head: AtHead) -> Iterator[None]:
        """For a trial: the module runs its own layers, and goes on past the head."""
        self.at_head, self.weights.runs_own_layers = at_head, True
        try:
            yield
        finally:
            self.at_head, self.weights.runs_own_layers = self.stop_at_head, False

    @contextlib.contextmanager
    def inside(self, sequences: Sequences | None, *homes: int) -> Iterator[None]:
        """Autocast lets fp32 tables and 16-bit activations meet, as they do in the module's usual training loop."""
        device, dtype, weights = self.settings.device.type, self.settings.dtype, self.weights
        outer = running.sequences, weights.entered
        running.sequences, weights.entered = sequences, list(homes)
        is_mixed = dtype != torch.float32 and device != "meta"
        try:
            with torch.autocast(device, dtype, cache_enabled=False) if is_mixed else contextlib.nullcontext():
                yield
        finally:
            running.sequences, weights.entered = outer

    def run(
        self, part: Callable[..., Any], sequences: Sequences, inputs: list[Tensor], is_training: bool | None = None
    ) -> Any:
        is_training = self.model.is_training() if is_training is None else is_training
        if self.module.training != is_training:
            self.module.train(is_training)
        try:
            with self.inside(sequences, ROOT):
                return part(*inputs)
        finally:
            self.weights.require_same_buffers()

    def hidden(
        self, part: Callable[..., Any], sequences: Sequences, inputs: list[Tensor], is_training: bool | None = None
    ) -> Tensor:
        """Returns the head's input, as [tokens, dim]."""
        try:
            self.run(part, sequences, inputs, is_training)
        except _ReachedHead as reached:
            hidden, reached.hidden = reached.hidden, None
        else:
            raise InputError(f"the module never calls its head {self.head_name}. See head=.")
        shape = sequences.tokens.shape
        if hidden.shape[:-1] not in (shape, (shape.numel(),)):
            refuse_head_input(self.head_name, hidden, shape)
        scaled = hidden if self.logit_scale == 1 else hidden * self.logit_scale
        return scaled.to(self.settings.dtype).reshape(shape.numel(), -1)

    def stop_at_head(self, hidden: Tensor) -> Tensor:
        if self.weights.entered != [ROOT]:
            raise InputError(f"the head {self.head_name} is called inside a block, or outside rhea. See head=.")
        raise _ReachedHead(hidden)

    def require_outside_blocks(self, name: str) -> None:
        if self.weights.entered != [ROOT]:
            raise_misplaced(f"the block {name} is called inside another block, or outside rhea. See blocks=.")

    def call_block(self, index: int, forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        name = self.block_names[index]
        self.require_outside_blocks(name)
        if index in self.changing and self.model.is_recomputed():
            raise InputError(
                f"the block {name} cannot be recomputed (activation_checkpoint.mode), because it changes its buffer "
                f"{self.changing[index]}"
            )
        with self.inside(running.sequences, ROOT, index):
            if self.compiler and self.model.is_training():
                return self.compiler.call(name, self.module.get_submodule(name), forward, args, kwargs)
            return forward(*args, **kwargs)

    def run_block(self, index: int, forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        name = self.block_names[index]
        self.require_outside_blocks(name)
        given: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        inputs = _Tree(given | _mappings(given), f"the block {name} gets")
        results: list[_Tree] = []
        sequences, count = running.sequences, len(args)  # A recomputation comes after the forward pass has ended.

        def body(tensors: list[Tensor]) -> list[Tensor]:
            arguments = inputs.around(tensors)
            before = _mappings(arguments)
            named = {key: value for key, value in arguments.items() if isinstance(key, str)}
            with self.inside(sequences, ROOT):
                result = self.call_block(index, forward, *(arguments[i] for i in range(count)), **named)
            written = {
                place: {key: value for key, value in arguments[place].items() if value is not old.get(key)}
                for place, old in before.items()
            }
            results[:] = [_Tree((result, written), f"the block {name} returns")]
            return results[0].take_tensors()

        outputs = self.model.run_block(index, inputs.take_tensors(), body)
        result, written = results[0].around(outputs)
        for place, entries in written.items():
            given[place].update(entries)
        return result

    def is_capturing(self) -> bool:
        return bool(self.settings.device.type == "cuda" and torch.cuda.is_current_stream_capturing())
