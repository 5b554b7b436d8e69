"""Runs a module on a few tokens before its first pass, so that rhea never trains another model than the one written."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from rhea.native import InputError, native
from rhea.parts import is_same_function, ramp
from rhea.running import Sequences, handle_of, running
from rhea.weights import ROOT

if TYPE_CHECKING:
    from rhea.adoption import Adoption

MOST_TOKENS = 16


class Trial:
    """Of the whole module, or in a pipeline of one part, on the `inputs` that this has got."""

    def __init__(
        self, adoption: "Adoption", name: str, part: Callable[..., Any], inputs: list[Tensor] | None, ends_in_head: bool
    ) -> None:
        self.adoption, self.name, self.part, self.ends_in_head = adoption, name, part, ends_in_head
        self.device, self.head = adoption.settings.device, adoption.head_name
        self.is_exact = adoption.settings.dtype == torch.float32
        tables = [part.num_embeddings for part in adoption.module.modules() if isinstance(part, nn.Embedding)]
        self.ids = min(adoption.vocab_size, max(tables, default=adoption.vocab_size))  # The head may be padded.
        self.inputs = inputs or [self.tokens(2 if adoption.trial_length <= MOST_TOKENS else 1, adoption.trial_length)]
        self.shape = self.inputs[0].shape[:2]
        self.is_own_input = inputs is None
        self.sequences = Sequences.of(native.Batch(self.tokens(*self.shape), None))

    def tokens(self, count: int, length: int) -> Tensor:
        numbers = torch.arange(1, count * length + 1, device=self.device)  # The id 0 is often special.
        return numbers.view(count, length) * 7919 % self.ids

    @contextlib.contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """So each run draws the same random numbers, and starts from the same buffers."""
        buffers = [(buffer, buffer.clone()) for *_, buffer in self.adoption.weights.saved]
        try:
            with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
                yield
        finally:
            for buffer, before in buffers:
                buffer.data.copy_(before)  # Autograd may have saved it.

    @contextlib.contextmanager
    def shaken(self) -> Iterator[None]:
        """The module runs its own Linears, on copies of its trained weights, and must leave those as they are.

        A weight that starts at zero or one hides what it will do later, so any constant one gets other values.
        """
        weights = self.adoption.weights
        copies: dict[str, tuple[int, Tensor, Tensor]] = {}  # One for all reads, as a loop over experts makes many.

        def require_unchanged(of_homes: Callable[[int], bool]) -> None:
            for name in [name for name in copies if of_homes(copies[name][0])]:
                _, copy, size = copies.pop(name)
                if copy._version or not _size_of(copy).isclose(size, 0, 0, equal_nan=True):
                    raise InputError(f"the module changes its parameter {name} in forward(), which rhea cannot keep")

        def copy_of(name: str, home: int, value: Tensor) -> Tensor:
            require_unchanged(lambda other: home != ROOT and other not in (ROOT, home))  # Earlier blocks have ended.
            if name in copies:
                return copies[name][1]
            copy = value.detach().clone()
            if copy.numel() > 0 and torch.equal(*copy.aminmax()):
                waves = torch.arange(1, copy.numel() + 1, device=self.device).sin().view(copy.shape)
                copy = copy.add(waves.to(copy.dtype), alpha=0.25 if copy.dim() < 2 else copy.shape[-1] ** -0.5)
            copies[name] = (home, copy, _size_of(copy))
            return copy

        weights.on_read = copy_of
        try:
            yield
        finally:
            weights.on_read = None
        require_unchanged(lambda home: True)

    def with_other_start(self, cut: int) -> list[Tensor]:
        """The inputs, with other values at the first `cut` places."""
        others = [x.clone() for x in self.inputs]
        for x in others:
            if x.shape[:2] == self.shape and x.is_floating_point():
                x[:, :cut] = 1 - x[:, :cut].flip(-1)
        if not others[0].is_floating_point():
            others[0][:, :cut] = (others[0][:, :cut] + 1) % self.ids
        return others

    def output(self, sequences: Sequences, inputs: list[Tensor]) -> Tensor:
        """What rhea makes of the part, as [batch, length, width]."""
        copies = [x.clone() for x in inputs]
        with self.leaving_no_trace():
            if self.ends_in_head:
                return self.adoption.hidden(self.part, sequences, copies).unflatten(0, sequences.tokens.shape)
            return self.adoption.run(self.part, sequences, copies)[0].reshape(*sequences.tokens.shape, -1)

    def own_logits(self, head: Callable[[Tensor], Tensor], is_training: bool) -> Tensor:
        """Those of the module as it is written, for the first tokens."""

        def on_first_tokens(hidden: Tensor) -> Tensor:
            if hidden.shape[:-1].numel() != self.shape.numel():
                refuse_head_input(self.head, hidden, self.shape)
            return head(hidden if self.is_own_input else hidden.reshape(*self.shape, -1)[:2, :MOST_TOKENS])

        with self.leaving_no_trace(), self.adoption.as_written(on_first_tokens), torch.no_grad():
            result = self.adoption.run(self.part, self.sequences, [x.clone() for x in self.inputs], is_training)
        numbers = [x for x in pytree.tree_leaves(result) if isinstance(x, Tensor) and x.dim() == 0]
        if any(x.is_floating_point() and x != 0 for x in numbers):
            raise InputError(
                "the module returns a number beside its logits. rhea trains on the cross-entropy alone, and would drop "
                "an auxiliary loss. To train without it, return only the logits."
            )
        logits = result["logits"] if isinstance(result, Mapping) else result
        return (logits[0] if isinstance(logits, tuple | list) else logits).float()

    def check_logits(self) -> None:
        """Learns what the module does to its logits, and holds rhea's to the module's own."""
        adoption, head = self.adoption, self.adoption.weights.head
        adoption.logit_scale, cap = self.fit_logits(is_training=False)
        with self.shaken():
            in_training = self.fit_logits(is_training=True)
        if (adoption.logit_scale, cap) != in_training:
            raise InputError(
                f"the module scales the result of {self.head} by a trained parameter, or treats it otherwise in "
                "evaluation than in training. A factor can go before the head instead."
            )
        head.set_cap(cap)
        hidden = self.output(self.sequences, self.inputs)
        ours = head.logits((hidden if self.is_own_input else hidden[:2, :MOST_TOKENS]).flatten(0, 1).contiguous())
        errors = _errors(ours, self.own_logits(adoption.own_head, is_training=False).reshape(len(ours), -1))
        error = errors.quantile(0.9 if self.is_exact else 0.6).item()  # Rounding may change a token's expert.
        if error > (1e-3 if self.is_exact else 0.1):
            raise InputError(
                f"rhea's logits differ from those of the module's own forward() by {error:.1%}. That must end in "
                f"{self.head}, whose result it may only scale and cap. See head=."
            )

    def fit_logits(self, is_training: bool) -> tuple[float, float]:
        """The head gives a ramp z, from which the module must make c * tanh(s * z / c), or s * z. Returns s and c."""
        ramps = []

        def give_ramp(hidden: Tensor) -> Tensor:
            ramps.append(ramp(*hidden.shape[:-1], self.adoption.vocab_size, device=self.device).requires_grad_())
            torch.set_grad_enabled(True)  # Until the module returns.
            return ramps[-1].clone()

        with torch.enable_grad():
            given = self.own_logits(give_ramp, is_training).flatten()
            if len(ramps) != 1:
                raise InputError(f"the module must call its head {self.head} once, not {len(ramps)} times. See head=.")
            z = ramps[0].flatten()
            slope, largest = (given[0] / z[0]).item(), given[-1].abs().item()
            cap = largest if largest < 0.9 * slope * z[-1].abs().item() else 0.0
            scale = (cap * torch.atanh(given[0] / cap) / z[0]).item() if cap else slope
            scale = 1.0 if abs(scale - 1) < 1e-5 else scale
            fitted = cap * torch.tanh(scale * z / cap) if cap else scale * z
            fits = is_same_function(given, fitted, ramps[0], tolerance=0.02)
        if not fits or (scale != 1 and self.adoption.weights.head.bias() is not None):
            raise InputError(
                f"the module does more to the result of {self.head} than rhea can without the full logits. It may "
                "cap them by c * tanh(z / c), and multiply them by a number if the head has no bias. Any other "
                "bias must be the head's own."
            )
        return scale, cap

    def check_state(self) -> None:
        """Finds the buffers that training changes. If the data decides how, each rank would keep others."""
        adoption, saved = self.adoption, self.adoption.weights.saved
        after = []
        for inputs in (self.inputs, self.with_other_start(self.shape[1])) if saved else (self.inputs,):
            with self.leaving_no_trace(), self.shaken():
                run = adoption.hidden if self.ends_in_head else adoption.run
                run(self.part, self.sequences, [x.clone() for x in inputs], True)
                after.append([buffer.clone() for *_, buffer in saved])
        is_split = adoption.settings.dp * adoption.settings.cp > 1 and not torch.distributed.is_initialized()
        for (name, *_, buffer), first, second in zip(saved, after[0], after[-1], strict=True):
            if not buffer.isclose(first, 0, 0, equal_nan=True).all():
                adoption.changing[adoption.weights.home_of([name])] = name
            if is_split and not first.isclose(second, 0, 0, equal_nan=True).all():
                raise InputError(
                    f"the module changes its buffer {name} by the data, so each rank would train another model. Run "
                    "on one rank, or start torch.distributed and let the module sum what it counts over the ranks."
                )

    def is_causal(self) -> bool:
        """Whether a sequence's first half is the same when another half follows it."""
        cut = self.shape[1] // 2
        tokens = self.inputs[0]
        other_end = torch.cat([tokens[:, :cut], self.with_other_start(self.shape[1])[0][:, cut:]], 1)
        return cut == 0 or self.is_same(*(self.output(self.sequences, [x])[:, :cut] for x in (tokens, other_end)))

    def is_same(self, first: Tensor, second: Tensor) -> bool:
        """For [batch, length, width]. Rounding may change an expert of a few tokens, where there are many."""
        errors = _errors(first.flatten(0, 1), second.flatten(0, 1)).sort().values
        return bool(errors[-1 - len(errors) // 50] <= (1e-4 if self.is_exact else 0.02))

    def check_documents(self) -> None:
        """Other tokens in a sequence's first document must change nothing in its second."""
        cut = self.shape[1] // 2
        is_first = (torch.arange(self.shape[1], device=self.device) == cut).expand(self.shape)
        sequences = Sequences.of(native.Batch(self.sequences.tokens, is_first.contiguous()))
        others = self.with_other_start(cut)
        running.has_asked = self.name in ("before_blocks()", "after_blocks()")
        with self.shaken():
            second = slice(cut, cut + MOST_TOKENS // 2)
            is_apart = self.is_same(*(self.output(sequences, x)[:2, second] for x in (self.inputs, others)))
        if not running.has_asked or not is_apart:
            raise InputError(
                f"the data has documents, and in {self.name} tokens see across their boundaries. Its attention should "
                "be rhea.ops.attention, and any other layer that mixes tokens must follow rhea.ops.documents()."
            )

    def check_context_parallel(self) -> None:
        """Outside attention, a token must get the same results beside any others. The sequence has its full length,
        since a model may treat late places otherwise."""
        tokens = self.tokens(1, self.adoption.settings.max_length)
        places = torch.arange(tokens.shape[1], device=self.device)
        some = places[: len(places) // 2].flip(0)

        def results_at(chosen: Tensor) -> list[Tensor]:
            results = []

            def attend_to_itself(heads: list[Tensor], *settings: object) -> Tensor:
                q, k, v = heads[:3]
                results.append(torch.cat([x[:, :, 0] for x in (q, k, v)], 2))
                return v.repeat_interleave(q.shape[2] // v.shape[2], 2)

            sequences = Sequences(tokens[:, chosen], chosen[None], None, False, handle_of(attend_to_itself))
            output = self.output(sequences, [sequences.tokens])
            return [*results, output]

        with self.shaken():
            whole, part = results_at(places), results_at(some)
            is_local = len(whole) == len(part) and all(
                self.is_same(x[:, some], y) for x, y in zip(whole, part, strict=True)
            )
        if not is_local:
            refuse_context_parallel(self.adoption.settings.cp)


def refuse_context_parallel(degree: int) -> None:
    raise InputError(
        f"parallelism.context_parallel_degree {degree} gives a rank only a part of each sequence. The module must then "
        "mix tokens by rhea.ops.attention alone, and take their places from rhea.ops.positions."
    )


def refuse_head_input(head: str, hidden: Tensor, tokens: torch.Size) -> NoReturn:
    raise InputError(
        f"the head {head} gets {list(hidden.shape)} for tokens of {list(tokens)}. Called with the tokens alone, the "
        "module must give it [batch, length, dim]: every place, and not only the last."
    )


def _size_of(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, 1, dtype=torch.float32)


def _errors(rows: Tensor, expected: Tensor) -> Tensor:
    return ((rows.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1)).nan_to_num()
