"""Hands a torch.nn.Module's parameters and buffers to rhea.

Each parameter becomes a Weight, and reading it in the module gives that weight's gathered value. An nn.Linear, a gated
MLP and experts also get the forward pass of rhea's own layer.
"""

import dataclasses
import functools
import inspect
import traceback
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils import checkpoint

from rhea.native import InputError, native
from rhea.parts import as_gated_mlp, is_plain_linear, joined, role_of
from rhea.running import call_native, handle_of

ROOT, EMBEDDINGS = -1, -2
"""In place of a block's number, for what lies outside all blocks. A pipeline keeps embeddings on its first stage."""

DESCRIBING = {"size", "dim", "numel", "is_floating_point", "element_size", "__len__", "__hash__"}
DESCRIBING |= {"dtype", "device", "shape", "ndim", "requires_grad", "is_cuda", "is_meta", "layout"}


def raise_misplaced(message: str) -> NoReturn:
    """For code that runs where rhea has not gathered its weights. The usual cause gets a message of its own."""
    if any(frame.filename == checkpoint.__file__ for frame in traceback.extract_stack()):
        message = "the module uses torch.utils.checkpoint. Take that out, and set activation_checkpoint.mode instead."
    raise InputError(message)


class _Absent(Tensor):
    """A parameter where it is not gathered. It tells its shape, dtype and device, and refuses all else."""

    refusal: str

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name not in DESCRIBING:
            raise_misplaced(next(x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, cls)).refusal)
        return super().__torch_function__(function, types, args, kwargs)


class Parameters(dict[str, Any]):
    """Takes the place of a module's `_parameters`. Each entry is None, or a function that reads the weight."""

    def __getitem__(self, name: str) -> Tensor | None:
        read = super().__getitem__(name)
        return read and read()

    def stand_ins(self) -> dict[str, nn.Parameter | None]:
        return {name: read and read.stand_in for name, read in super().items()}

    def items(self) -> Any:
        return ((name, self[name]) for name in self)

    def values(self) -> Any:
        return (self[name] for name in self)


def is_adopted(module: nn.Module) -> bool:
    return isinstance(module._parameters, Parameters)


@dataclasses.dataclass
class _Place:
    """A parameter in a Weight, which may stack two of one shape."""

    weight: Any
    index: int = 0
    count: int = 1


@dataclasses.dataclass
class _Layer:
    handle: Tensor
    width: int
    dtype: torch.dtype
    arguments: tuple[str, ...]


def _native_forward(self: nn.Module, *inputs: Tensor, **named: Tensor) -> Tensor:
    layer = self.rhea_layer
    tensors = [*inputs, *(named[name] for name in layer.arguments[len(inputs) :])]
    return call_native(layer.handle, layer.width, layer.dtype, tensors)


class Weights:
    """`model` is the C++ half. `first_values` is None if the weights will be loaded."""

    def __init__(
        self,
        model: Any,
        module: nn.Module,
        block_names: Sequence[str],
        head_name: str,
        in_float32: Collection[str],
        first_values: Callable[[Tensor], Tensor] | None,
    ) -> None:
        self.model, self.module, self.block_names, self.in_float32 = model, module, block_names, in_float32
        self.settings = types.SimpleNamespace(**model.settings())
        self.entered: list[int] = []  # The root and the block that are running.
        self.runs_own_layers = False
        self.on_read: Callable[[str, int, Tensor], Tensor] | None = None  # For a trial: the name, home and value.
        self.numbers = {module.get_submodule(name): index for index, name in enumerate(block_names)}
        for name in block_names:
            model.add_block(name)

        # A module that stands in several places has its first name, and belongs to a block only if all its places do.
        names: dict[nn.Parameter, list[str]] = defaultdict(list)
        for name, parameter in module.named_parameters(remove_duplicate=False):
            names[parameter].append(name)
        if without_values := [names[p][0] for p in names if nn.parameter.is_lazy(p) or p.is_meta]:
            raise InputError(f"{without_values[0]} has no values yet. Build the module on the CPU, with all its sizes.")
        if hooked := [names[p][0] for p in names if p._backward_hooks or p._post_accumulate_grad_hooks]:
            raise InputError(f"{hooked[0]} has a gradient hook, which rhea never calls. Hook a result in forward().")
        self.names = [its_names[0] for its_names in names.values()]
        places = self.add_weights(names, head_name)
        if first_values:
            for parameter, place in places.items():
                place.weight.assign(place.index, functools.partial(first_values, parameter))
        readers = {p: self.reader(names[p], p, places[p]) for p in names}
        for part in module.modules():
            if part._parameters:
                part._parameters = Parameters({key: readers.get(p) for key, p in part._parameters.items()})
        for parameter in names:  # Code that has kept one by another way then fails, and reads no stale values.
            parameter.data = parameter.new_empty(0)
        self.add_buffers()

    def home_of(self, names: Sequence[str]) -> int:
        homes = set()
        for name in names:
            parts = name.split(".")
            above = (self.module.get_submodule(".".join(parts[:end])) for end in range(1, len(parts)))
            homes.add(next((self.numbers[part] for part in above if part in self.numbers), ROOT))
        home = homes.pop() if len(homes) == 1 else ROOT
        return home if home != ROOT and names[0].startswith(f"{self.block_names[home]}.") else ROOT

    def relative(self, name: str, home: int) -> str:
        return name if home == ROOT else name[len(self.block_names[home]) + 1 :]

    def add_weights(self, names: dict[nn.Parameter, list[str]], head_name: str) -> dict[nn.Parameter, _Place]:
        head = self.module.get_submodule(head_name)
        owners = defaultdict(set)
        for part in self.module.modules():
            for parameter in part.parameters(recurse=False):
                owners[parameter].add(part)

        places: dict[Any, _Place] = {}
        for path, part in self.module.named_modules():
            parameters = list(part.parameters())
            is_free = all(len(owners[p]) == 1 and p.requires_grad and p not in places for p in parameters)
            its_names = [names[p][0] for p in parameters]
            is_usual = all(name.startswith(f"{path}.") and name not in self.in_float32 for name in its_names)
            homes = {self.home_of(names[p]) for p in parameters}
            if is_free and is_usual and len(homes) == 1 and head not in part.modules() and part not in self.numbers:
                places |= self.add_layer(path, part, homes.pop())
            for parameter in part.parameters(recurse=False):
                if parameter in places or parameter is head.bias or owners[parameter] == {head}:
                    continue
                name, home = names[parameter][0], self.home_of(names[parameter])
                role = "embedding" if head in owners[parameter] and parameter.dim() == 2 else role_of(part, parameter)
                if role == "expert" and self.settings.ep > 1:
                    self.refuse_expert_parallel(f"{name} is not among them")
                owner = EMBEDDINGS if role == "embedding" and home == ROOT else home
                spec = (self.relative(name, home), parameter.shape or (1,), role, name in self.in_float32)
                places[parameter] = _Place(self.model.add_plain(owner, *spec, not parameter.requires_grad))
        if self.settings.ep > 1 and not any(hasattr(part, "rhea_experts") for part in self.module.modules()):
            self.refuse_expert_parallel("the module has none")

        tied = places.get(head.weight)
        sizes = (head.in_features, head.out_features, head.bias is not None)
        self.head = self.model.add_head(head_name, *sizes, tied and tied.weight)
        places |= {head.weight: _Place(self.head.weight()), head.bias: _Place(self.head.bias())}
        places.pop(None, None)
        for parameter in head.parameters():
            if not parameter.requires_grad and places[parameter].weight.requires_grad():
                raise InputError(f"to freeze the head's {names[parameter][0]}, also name it in training.freeze")
        return places

    def refuse_expert_parallel(self, reason: str) -> None:
        key = f"parallelism.expert_parallel_degree {self.settings.ep}"
        raise InputError(f"{key} spreads the experts of rhea.ops.Experts, and {reason}")

    def add_layer(self, path: str, part: nn.Module, home: int) -> dict[Any, _Place]:
        """If rhea has a layer that does the part's work, that takes its place. Returns the parameters that it holds."""
        model, name, functions = self.model, self.relative(path, home), native.Nonlinearity.__members__
        if is_plain_linear(part):
            layer = model.add_linear(home, name, part.in_features, part.out_features, part.bias is not None)
            self.replace(path, part, home, functools.partial(model.run_linear, layer), part.out_features)
            return {part.weight: _Place(layer.weight()), part.bias: _Place(layer.bias())}
        if hasattr(part, "rhea_experts"):
            (top_k, activation), shape = part.rhea_experts, part.down_proj.shape
            layer = model.add_experts(home, name, shape, top_k, functions[activation])
            run = functools.partial(model.run_experts, layer)
            self.replace(path, part, home, run, shape[1], has_own=self.settings.ep == 1)
            return {part.gate_up_proj: _Place(layer.up()), part.down_proj: _Place(layer.down())}
        if mlp := as_gated_mlp(part):
            gate, up, down = (part.get_submodule(child).weight for child in mlp[0])
            layer = model.add_mlp(home, name, mlp[0], *down.shape, functions[mlp[1]])
            self.replace(path, part, home, functools.partial(model.run_mlp, layer), down.shape[0])
            return {gate: _Place(layer.up(), 0, 2), up: _Place(layer.up(), 1, 2), down: _Place(layer.down())}
        return {}

    def replace(
        self, path: str, part: nn.Module, home: int, layer: Callable[..., Tensor], width: int, has_own: bool = True
    ) -> None:
        own = part.forward

        def run(tensors: list[Tensor]) -> Any:
            if home not in self.entered:
                raise_misplaced(self.refusal(path, home))
            takes_own = has_own and (self.runs_own_layers or tensors[0].numel() == 0)
            takes_own = takes_own or (self.on_read is not None and not hasattr(part, "rhea_experts"))
            return (own if takes_own else layer)(*tensors)

        part.rhea_layer = _Layer(handle_of(run), width, self.settings.dtype, tuple(inspect.signature(own).parameters))
        part.forward = types.MethodType(_native_forward, part)

    def reader(self, names: Sequence[str], parameter: nn.Parameter, place: _Place) -> Callable[[], Tensor]:
        home, shape = self.home_of(names), parameter.shape
        dtype = torch.float32 if names[0] in self.in_float32 else self.settings.dtype
        blank = torch.full((), torch.nan, dtype=dtype, device=self.settings.device).expand(shape)
        absent = blank.as_subclass(_Absent)
        absent.refusal = self.refusal(names[0], home)

        def read() -> Tensor:
            if home not in self.entered:
                return absent
            value = self.model.read(place.weight)
            value = value.chunk(place.count)[place.index] if place.count > 1 else value if shape else value.squeeze(0)
            return self.on_read(names[0], home, value) if self.on_read and place.weight.requires_grad() else value

        stand_in = read.stand_in = nn.Parameter(blank, place.weight.requires_grad())  # type: ignore[attr-defined]
        stand_in.read = weakref.proxy(read)
        return read

    def refusal(self, name: str, home: int) -> str:
        if home == ROOT:
            return f"{name} has values only while rhea runs the module. Read it with Trainer.weight()."
        return (
            f"{name} is used outside the forward() of its block {self.block_names[home]}, where it is not gathered. "
            "Let the model own it too, or choose other blocks with blocks=."
        )

    def add_buffers(self) -> None:
        self.saved: list[tuple[str, nn.Module, str, Tensor]] = []
        moved: dict[int, tuple[Tensor, Tensor]] = {}  # Those that are shared stay so.
        for path, part in self.module.named_modules():
            for table in (part._buffers, vars(part)):
                for key, value in list(table.items()):
                    if not isinstance(value, Tensor):
                        continue
                    is_new = id(value) not in moved
                    table[key] = moved.setdefault(id(value), (value, value.detach().to(self.settings.device)))[1]
                    if is_new and table is part._buffers and key not in part._non_persistent_buffers_set:
                        name = joined(path, key)
                        home = self.home_of([name])
                        as_real = torch.view_as_real(table[key]) if value.is_complex() else table[key]
                        self.model.add_buffer(home, self.relative(name, home), as_real)
                        self.saved.append((name, part, key, table[key]))

    def require_same_buffers(self) -> None:
        for name, part, key, buffer in self.saved:
            if part._buffers[key] is not buffer:
                raise InputError(
                    f"the module replaces its buffer {name}. Change it in place, so that a graph sees that."
                )
