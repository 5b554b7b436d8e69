"""Runs a torch.nn.Module on rhea's weights. Its other half is bindings/model.cpp.

Each parameter becomes a Weight, and reading it in the module gives that weight's gathered value. An nn.Linear runs on
rhea's matmul, each block passes through rhea for sharding and recomputation, and the forward pass ends at the head's
input, so that the full logits never exist.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from rhea.native import InputError
from rhea.ops import running
from rhea.parts import find_blocks, find_head, is_plain_linear, role_of
from rhea.trial import Trial

ROOT = -1
"""In place of a block's number, for what lies outside all blocks."""

DESCRIBING = {"size", "dim", "numel", "is_floating_point", "element_size", "__len__", "__hash__"}
DESCRIBING |= {"dtype", "device", "shape", "ndim", "requires_grad", "is_cuda", "is_meta", "layout"}


class _ReachedHead(BaseException):
    """Ends the module's forward pass. It is no Exception, so the module's own handlers let it through."""

    def __init__(self, hidden: torch.Tensor) -> None:
        self.hidden = hidden


class _Absent(torch.Tensor):
    """A parameter where it is not gathered. It tells its shape, dtype and device, and refuses all else."""

    refusal: str

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name not in DESCRIBING:
            raise InputError(next(x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, cls)).refusal)
        return super().__torch_function__(function, types, args, kwargs)


class _Parameters(dict[str, Any]):
    """Takes the place of a module's `_parameters`. Each entry is None, or a function that reads the weight."""

    def __getitem__(self, name: str) -> torch.Tensor | None:
        read = super().__getitem__(name)
        return read and read()

    def items(self) -> Any:
        return ((name, self[name]) for name in self)

    def values(self) -> Any:
        return (self[name] for name in self)


def is_adopted(module: nn.Module) -> bool:
    return isinstance(module._parameters, _Parameters)


class _Tree:
    """A block's arguments or results, with the tensors taken out. The first of those is a floating-point one."""

    def __init__(self, value: object, what: str) -> None:
        leaves, self.structure = pytree.tree_flatten(value)
        places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        self.places = sorted(places, key=lambda i: (not leaves[i].requires_grad, not leaves[i].is_floating_point()))
        if not places or not leaves[self.places[0]].is_floating_point():
            raise InputError(f"{what} no floating-point tensor, alone or in tuples, lists and dicts. See blocks=.")
        self.tensors = [leaves[i] for i in self.places]
        self.others = [None if i in places else leaf for i, leaf in enumerate(leaves)]

    def take_tensors(self) -> list[torch.Tensor]:
        tensors, self.tensors = self.tensors, []
        return tensors

    def around(self, tensors: Sequence[torch.Tensor]) -> Any:
        given = dict(zip(self.places, tensors, strict=True))
        return pytree.tree_unflatten([given.get(i, other) for i, other in enumerate(self.others)], self.structure)


class Adoption:
    """`model` is the C++ model that is being built. `first_values` is None if the weights will be loaded."""

    def __init__(
        self,
        model: Any,
        module: nn.Module,
        blocks: Sequence[str] | None,
        head: str | None,
        first_values: Callable[[torch.Tensor], torch.Tensor] | None,
    ) -> None:
        self.model, self.module, self.device, self.dtype = model, module, model.device(), model.dtype()
        self.head_name = find_head(module, head)
        self.block_names = find_blocks(module, blocks, self.head_name)
        self.entered: list[int] = []  # The root and the block that are running.
        self.runs_own_linears = False
        self.at_head: Callable[[torch.Tensor], torch.Tensor] = self.stop_at_head
        self.logit_scale = 1.0

        self.numbers = {module.get_submodule(name): index for index, name in enumerate(self.block_names)}
        for block, index in self.numbers.items():
            model.add_block(self.block_names[index])
            block.forward = functools.partial(self.run_block, index, block.forward)
        self.adopt_parameters(first_values)
        self.adopt_buffers()

    def block_of(self, name: str) -> int:
        return next((i for i, block in enumerate(self.block_names) if name.startswith(f"{block}.")), ROOT)

    def adopt_parameters(self, first_values: Callable[[torch.Tensor], torch.Tensor] | None) -> None:
        # A module that stands in several places has its first name, and belongs to a block only if all its places do.
        names: dict[nn.Parameter, list[str]] = defaultdict(list)
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            names[parameter].append(name)
        if without_values := [names[p][0] for p in names if nn.parameter.is_lazy(p) or p.is_meta]:
            raise InputError(f"{without_values[0]} has no values yet. Build the module on the CPU, with all its sizes.")
        self.homes = {p: self.home_of(its_names) for p, its_names in names.items()}
        self.mixes_dtypes = len({parameter.dtype for parameter in names}) > 1

        weights = self.add_weights(names)
        if first_values:
            for parameter, weight in weights.items():
                weight.assign(torch.atleast_1d(first_values(parameter).detach()))
        readers = {p: self.reader(names[p][0], p, weights[p]) for p in names}
        for part in self.module.modules():
            part._parameters = _Parameters({key: readers.get(p) for key, p in part._parameters.items()})
        for parameter in names:  # Code that has kept one by another way then fails, and reads no stale values.
            parameter.data = parameter.new_empty(0)
        del self.homes

    def stays_float32(self, parameter: nn.Parameter) -> bool:
        return self.mixes_dtypes and bool(parameter.dtype == torch.float32)

    def home_of(self, names: Sequence[str]) -> int:
        homes = set()
        for name in names:
            parts = name.split(".")
            above = (self.module.get_submodule(".".join(parts[:end])) for end in range(1, len(parts)))
            homes.add(next((self.numbers[part] for part in above if part in self.numbers), ROOT))
        home = homes.pop() if len(homes) == 1 else ROOT
        return home if home == self.block_of(names[0]) else ROOT

    def add_weights(self, names: dict[nn.Parameter, list[str]]) -> dict[nn.Parameter, Any]:
        head = self.module.get_submodule(self.head_name)
        if not all(parameter.requires_grad for parameter in head.parameters()):
            raise InputError(f"the head {self.head_name} cannot be frozen")
        owners = defaultdict(set)
        for part in self.module.modules():
            for parameter in part.parameters(recurse=False):
                owners[parameter].add(part)

        weights: dict[Any, Any] = {}
        for parameter, (name, *_) in names.items():
            if parameter in weights or owners[parameter] == {head}:
                continue
            home = self.homes[parameter]
            owner = self.module.get_submodule(name.rpartition(".")[0])
            relative = name if home == ROOT else name[len(self.block_names[home]) + 1 :]
            stays_float32 = self.stays_float32(parameter)
            is_alone = all(owners[p] == {owner} and p.requires_grad for p in owner.parameters(recurse=False))
            if (
                is_plain_linear(owner)
                and is_alone
                and "." in relative
                and not stays_float32
                and name.endswith(".weight")
            ):
                sizes = (owner.in_features, owner.out_features, owner.bias is not None)
                linear = self.model.add_linear(home, relative.rpartition(".")[0], *sizes)
                weights |= {owner.weight: linear.weight(), owner.bias: linear.bias()}
                owner.forward = functools.partial(self.run_linear, name, home, linear, owner.forward)
            else:
                role = "embedding" if head in owners[parameter] and parameter.dim() == 2 else role_of(owner, parameter)
                shape = parameter.shape or (1,)
                weights[parameter] = self.model.add_plain(home, relative, shape, role, stays_float32)

        sizes = (head.in_features, head.out_features, head.bias is not None)
        self.head = self.model.add_head(self.head_name, *sizes, weights.get(head.weight))
        self.vocab_size, self.own_head = head.out_features, head.forward
        weights |= {head.weight: self.head.weight(), head.bias: self.head.bias()}
        head.forward = lambda x: self.at_head(x)
        weights.pop(None, None)
        return weights

    def reader(self, name: str, parameter: nn.Parameter, weight: Any) -> Callable[[], torch.Tensor]:
        home, shape, is_trained = self.homes[parameter], parameter.shape, parameter.requires_grad
        dtype = torch.float32 if self.stays_float32(parameter) else self.dtype
        absent = torch.empty((), dtype=dtype, device=self.device).expand(shape).as_subclass(_Absent)
        absent.refusal = self.refusal(name, home)

        def read() -> torch.Tensor:
            if home not in self.entered:
                return absent
            value = self.model.read(weight, is_trained)
            return value if shape else value.squeeze(0)

        return read

    def refusal(self, name: str, home: int) -> str:
        if home == ROOT:
            return f"{name} has values only while rhea runs the module. Read it with Trainer.weight()."
        return (
            f"{name} is used outside the forward() of its block {self.block_names[home]}, where it is not gathered. "
            "Let the model own it too, or choose other blocks with blocks=."
        )

    def adopt_buffers(self) -> None:
        self.saved: list[tuple[str, nn.Module, str, torch.Tensor]] = []
        moved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # Those that are shared stay so.
        for path, part in self.module.named_modules():
            for table in (part._buffers, vars(part)):
                for key, value in list(table.items()):
                    if not isinstance(value, torch.Tensor):
                        continue
                    is_new = id(value) not in moved
                    table[key] = moved.setdefault(id(value), (value, value.detach().to(self.device)))[1]
                    if is_new and table is part._buffers and key not in part._non_persistent_buffers_set:
                        name = f"{path}.{key}".lstrip(".")
                        self.model.add_buffer(name, table[key])
                        self.saved.append((name, part, key, table[key]))

    @contextlib.contextmanager
    def inside(self, documents: torch.Tensor | None, *homes: int) -> Iterator[None]:
        """Autocast lets fp32 tables and 16-bit activations meet, as they do in the module's usual training loop."""
        self.entered += homes
        outer, running.documents = running.documents, documents
        is_mixed = self.dtype != torch.float32 and self.device.type != "meta"
        casting = (
            torch.autocast(self.device.type, self.dtype, cache_enabled=False) if is_mixed else contextlib.nullcontext()
        )
        try:
            with casting:
                yield
        finally:
            running.documents = outer
            del self.entered[-len(homes) :]

    def run_block(self, index: int, forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        name = self.block_names[index]
        if self.entered != [ROOT]:
            raise InputError(f"the block {name} is called inside another block, or outside rhea. See blocks=.")
        inputs = _Tree((args, kwargs), f"the block {name} gets")
        results: list[_Tree] = []
        documents = running.documents  # A recomputation comes after the forward pass has ended.

        def body(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            args, kwargs = inputs.around(tensors)
            with self.inside(documents, ROOT, index):
                results[:] = [_Tree(forward(*args, **kwargs), f"the block {name} returns")]
            return results[0].take_tensors()

        outputs = self.model.run_block(index, inputs.take_tensors(), body)
        return results[0].around(outputs)

    def run_linear(self, name: str, home: int, linear: Any, own: Callable[..., Any], input: torch.Tensor) -> Any:
        if home not in self.entered:
            raise InputError(self.refusal(name, home))
        return own(input) if self.runs_own_linears or input.numel() == 0 else self.model.multiply(linear, input)

    def stop_at_head(self, hidden: torch.Tensor) -> torch.Tensor:
        if self.entered != [ROOT]:
            raise InputError(f"the head {self.head_name} is called inside a block, or outside rhea. See head=.")
        raise _ReachedHead(hidden)

    def run(self, tokens: torch.Tensor, documents: torch.Tensor | None, is_training: bool) -> torch.Tensor:
        if self.module.training != is_training:
            self.module.train(is_training)
        with self.inside(documents, ROOT):
            result = self.module(tokens)
        if isinstance(result, Mapping):
            return result["logits"]
        return result[0] if isinstance(result, tuple | list) else result

    def forward(self, tokens: torch.Tensor, documents: torch.Tensor | None) -> list[torch.Tensor]:
        """Returns the head's input, as [tokens, dim]."""
        try:
            self.run(tokens, documents, self.model.is_training())
        except _ReachedHead as reached:
            hidden, reached.hidden = reached.hidden, None
        else:
            raise InputError(f"the module never calls its head {self.head_name}. See head=.")
        if hidden.shape[:-1] not in (tokens.shape, (tokens.numel(),)):
            raise InputError(f"the head {self.head_name} gets {list(hidden.shape)} for tokens of {list(tokens.shape)}")
        for name, part, key, buffer in self.saved:
            if part._buffers[key] is not buffer:
                raise InputError(
                    f"the module replaces its buffer {name}. Change it in place, so that a graph sees that."
                )
        scaled = hidden if self.logit_scale == 1 else hidden * self.logit_scale
        return [scaled.to(self.dtype).reshape(tokens.numel(), -1)]

    def is_capturing(self) -> bool:
        return bool(self.device.type == "cuda" and torch.cuda.is_current_stream_capturing())

    def check_logits(self, length: int) -> list[torch.Tensor]:
        Trial(self, length).check_logits()
        return []

    def check_documents(self, length: int) -> list[torch.Tensor]:
        Trial(self, length).check_documents()
        return []
