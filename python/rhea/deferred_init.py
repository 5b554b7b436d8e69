"""Builds a module without the memory of its parameters, and later gives each the values that it would have had.

Ops on large tensors are recorded and not run. Their results are allocated but never touched, which costs no memory.
Each storage remembers the op that last wrote to it, so its values can be made again at any time, from the ops before.
"""

import contextlib
import dataclasses
import mmap
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

LARGE_BYTES = 1 << 16
MOST_OPS = 100  # Behind one storage. With more it gets its memory, which keeps the time linear.
OVERWRITING = {"normal_", "uniform_", "fill_", "zero_", "copy_"}
READING_MEMORY = {"numpy", "tolist", "data_ptr", "untyped_storage", "apply_", "map_"}
READING_MEMORY |= {"__array__", "__dlpack__", "__deepcopy__", "__reduce_ex__", "__repr__"}


def _pages(size: int) -> torch.UntypedStorage:
    """Memory that costs nothing until it is touched, and that the system gets back at once. malloc's does neither."""
    return torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8).untyped_storage()


@dataclasses.dataclass(eq=False)
class _Op:
    function: Any
    inputs: list[Any]
    structure: Any
    generator_state: torch.Tensor | None = None

    def __post_init__(self) -> None:
        before = [x.content.op for x in self.inputs if isinstance(x, _View) and x.content]
        self.count: int = 1 + sum(op.count for op in before)

    def run(self) -> Any:
        storages: dict[_Content, torch.UntypedStorage] = {}  # Inputs that share memory still do.
        inputs = [x.make(storages) if isinstance(x, _View) else x for x in self.inputs]
        args, kwargs = pytree.tree_unflatten(inputs, self.structure)
        if self.generator_state is not None:
            torch.set_rng_state(self.generator_state)
        return self.function(*args, **kwargs)


@dataclasses.dataclass(eq=False)
class _Content:
    """What a storage holds after an op, whose result lies in it with these strides."""

    op: _Op
    strides: tuple[int, ...]

    def make(self) -> torch.UntypedStorage:
        result = self.op.run()
        if result.stride() != self.strides:
            result = torch.empty_strided(result.shape, self.strides, dtype=result.dtype).copy_(result)
        return result.untyped_storage()


class _View:
    """A tensor as it was when an op read it. Without content, its values do not matter."""

    def __init__(self, tensor: torch.Tensor, content: _Content | None) -> None:
        self.content, self.dtype, self.bytes = content, tensor.dtype, tensor.untyped_storage().nbytes()
        self.place = (tensor.storage_offset(), tensor.shape, tensor.stride())

    def make(self, storages: dict[_Content, torch.UntypedStorage]) -> torch.Tensor:
        if self.content and self.content not in storages:
            storages[self.content] = self.content.make()
        storage = storages[self.content] if self.content else _pages(self.bytes)
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.place)


class Recording(TorchDispatchMode):
    """With `draws`, a random op moves the generator on as if it had run. That takes its time, and no memory.

    With `loads`, the ops read files that stay as they are, so their inputs need no copies.
    """

    def __init__(self, draws: bool, loads: bool) -> None:
        super().__init__()
        self.draws, self.loads, self.is_busy = draws, loads, False
        self.contents: weakref.WeakKeyDictionary[torch.UntypedStorage, _Content] = weakref.WeakKeyDictionary()

    def content_of(self, x: object) -> _Content | None:
        is_plain = isinstance(x, torch.Tensor) and x.layout == torch.strided
        return self.contents.get(x.untyped_storage()) if is_plain else None  # type: ignore[attr-defined]

    def values(self, x: Any) -> Any:
        """x itself if it has its values, and otherwise a new tensor with them."""
        content = self.content_of(x)
        with torch.random.fork_rng(devices=[]):
            return _View(x, content).make({}) if content else x

    def give_memory(self, storage: torch.UntypedStorage) -> None:
        if content := self.contents.pop(storage, None):
            with torch.random.fork_rng(devices=[]):
                storage.copy_(content.make())

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_busy or function.is_view:
            return function(*args, **kwargs)
        with self.busy():
            given = dict(zip((argument.name for argument in function._schema.arguments), args, strict=False)) | kwargs
            written = pytree.tree_leaves([given.get(a.name) for a in function._schema.arguments if a.is_write])
            result = self.record(function, args, kwargs, written)
            if result is not None:
                return result
            for x in pytree.tree_leaves((args, kwargs)) if written else []:
                if self.content_of(x) and (function.overloadpacket.__name__ == "set_" or any(x is y for y in written)):
                    self.give_memory(x.untyped_storage())
            args, kwargs = pytree.tree_map_only(torch.Tensor, self.values, (args, kwargs))
            return function(*args, **kwargs)

    def record(self, function: Any, args: Any, kwargs: Any, written: list[Any]) -> torch.Tensor | None:
        """Returns the op's result, without values, or None if it must run now."""
        inputs, structure = pytree.tree_flatten((args, kwargs))
        tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
        devices = [x.device for x in tensors] + [torch.device(kwargs.get("device") or "cpu")]
        is_in_place = len(written) == 1 and bool(args) and written[0] is args[0]
        if (
            [str(result.type) for result in function._schema.returns] != ["Tensor"]
            or (written and not (is_in_place and self.content_of(args[0])))
            or {torch.Tag.inplace_view, torch.Tag.dynamic_output_shape} & set(function.tags)
            or any(device.type != "cpu" for device in devices)
            or any(x.layout != torch.strided for x in tensors)
            or any(isinstance(x, torch.Generator) for x in inputs)
        ):
            return None
        result = args[0] if is_in_place else self.blank_result(function, args, kwargs)
        if result is None:
            return None

        kept = [self.snapshot(x) for x in inputs]
        overwrites = is_in_place and function.overloadpacket.__name__ in OVERWRITING
        if overwrites and result.is_contiguous() and result.nbytes == result.untyped_storage().nbytes():
            kept[0] = _View(result, None)
        op = _Op(function, kept, structure)
        if op.count > MOST_OPS and not self.loads:
            return None
        if torch.Tag.nondeterministic_seeded in function.tags:
            op.generator_state = torch.get_rng_state()
            if self.draws:
                scratch = [_View(result, None), *kept[1:]] if overwrites else kept
                dataclasses.replace(op, inputs=scratch).run()
        self.contents[result.untyped_storage()] = _Content(op, result.stride())
        return result

    def snapshot(self, x: object) -> object:
        if not isinstance(x, torch.Tensor):
            return x
        content = self.content_of(x)
        return _View(x, content) if content else x.detach() if self.loads else x.clone()

    @staticmethod
    def blank_result(function: Any, args: Any, kwargs: Any) -> torch.Tensor | None:
        """None unless it is large."""
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
        if any(argument.name == "device" for argument in function._schema.arguments):
            kwargs = kwargs | {"device": torch.device("meta")}
        try:
            like = function(*args, **kwargs)
        except (
            NotImplementedError,
            RuntimeError,
        ):  # The op has no meta kernel, or will say what is wrong when it runs.
            return None
        is_fresh = not any(isinstance(x, torch.Tensor) and torch._C._is_alias_of(x, like) for x in args)
        if not is_fresh or like.layout != torch.strided or like.nbytes < LARGE_BYTES:
            return None
        return torch.empty(0, dtype=like.dtype).set_(
            _pages(like.untyped_storage().nbytes()), 0, like.shape, like.stride()
        )

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        self.is_busy = True
        try:
            yield
        finally:
            self.is_busy = False


class _MemoryReads(TorchFunctionMode):
    """A few methods read a tensor's memory past the dispatcher."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in READING_MEMORY and not self.recording.is_busy:
            with self.recording.busy():
                self.recording.give_memory(args[0].untyped_storage())
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Each of the host's generators, which the program then gets back as they were."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        torch.default_generator.manual_seed(seed)
        stack.callback(random.setstate, random.getstate())
        random.seed(seed)
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
            numpy.random.seed(seed % 2**32)
        yield


def build_deferred(
    build: Callable[[], torch.nn.Module], seed: int, draws: bool, loads: bool = False
) -> tuple[torch.nn.Module, Recording]:
    """Returns what `torch.manual_seed(seed); build()` does. Its parameters' values come from the recording."""
    recording = Recording(draws, loads)
    with _seeded(seed), _MemoryReads(recording), recording:
        module = build()
    for storage in set(recording.contents) - {parameter.untyped_storage() for parameter in module.parameters()}:
        recording.give_memory(storage)
    return module, recording
