"""Compiles what lies between rhea's layers in a block.

Dynamo traces the whole block into one graph, in which each of rhea's layers is a single node. The graph is cut at those
nodes. They run as they are, and Inductor fuses each piece between them.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from rhea.native import native
from rhea.running import native_result, running

MOST_OPS = 400
"""In a piece. More come from an unrolled loop, which Inductor would take minutes for."""

INDUCTOR = {"fallback_random": True}
"""So dropout draws what it would uncompiled."""


WATCHING = torch._C._dispatch_key_parse("TESTING_ONLY_GenericMode")
"""By this dispatch key, the first step checks that no tensor passes between blocks behind rhea's back."""


def _shown(values: Sequence[Any]) -> list[Any]:
    """That check sees only what enters and leaves a compiled block."""
    with torch._C._SetExcludeDispatchKeyGuard(WATCHING, False):
        return [torch.ops.aten.alias(x) if isinstance(x, Tensor) else x for x in values]


def _run_native(handle: Tensor, width: int, dtype: torch.dtype, *arguments: object) -> Tensor:
    return handle.run(*arguments)


def _say_uncompiled(what: str, reason: object) -> None:
    first_line = str(getattr(reason, "inner_exception", reason)).strip().partition("\n")[0]
    warnings.warn(f"{what} runs uncompiled, and so more slowly: {first_line}", stacklevel=1)


def _copy_of(x: Any) -> Any:
    """With the same strides, and a history of its own."""
    if not isinstance(x, Tensor):
        return x
    span = x.numel() and 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.detach().as_strided((span,), (1,)).requires_grad_(x.requires_grad).clone().as_strided(x.shape, x.stride())


class _Piece(nn.Module):
    def __init__(self, graph: fx.GraphModule, name: str) -> None:
        super().__init__()
        self.graph, self.name = graph, name
        self.run: Callable[..., Any] | None = None

    def forward(self, *inputs: object) -> Any:
        if self.run is None:
            self.run = self.compiled_for(inputs)
        return self.run(*inputs)

    def compiled_for(self, inputs: Sequence[object]) -> Callable[..., Any]:
        """Runs it once in both directions, on copies. That compiles and tunes all of it now."""
        if (count := len(self.graph.graph.nodes)) > MOST_OPS:
            _say_uncompiled(f"a part of the block {self.name}", f"it has {count} ops")
            return self.graph.forward  # type: ignore[no-any-return]
        options = {"config_patches": INDUCTOR | {"deterministic": torch.are_deterministic_algorithms_enabled()}}

        def compile_and_try() -> Any:
            compiled = torch._inductor.standalone_compile(
                self.graph, list(inputs), dynamic_shapes="from_example_inputs", options=options
            )
            results = torch.utils._pytree.tree_leaves(compiled(*map(_copy_of, inputs)))
            ends = [y for y in results if isinstance(y, Tensor) and y.requires_grad]
            torch.autograd.backward(ends, [torch.zeros_like(y) for y in ends])
            return compiled

        devices = {x.device for x in inputs if isinstance(x, Tensor) and x.is_cuda}
        try:
            with torch.random.fork_rng(devices), warnings.catch_warnings():
                warnings.filterwarnings("ignore", module=r"torch\._inductor")  # Its advice is not for rhea's users.
                compiled: Callable[..., Any] = native.run_unwatched(compile_and_try)  # Tuning waits for the device.
        except Exception as error:  # Each stage of the compiler has errors of its own.
            _say_uncompiled(f"a part of the block {self.name}", error)
            return self.graph.forward  # type: ignore[no-any-return]
        return compiled


def _gather_siblings(graph: fx.Graph) -> None:
    """Layers with one input, such as q, k and v, move together, so that all that follows them is one piece."""
    latest: dict[fx.Node, fx.Node] = {}
    for node in [node for node in graph.nodes if node.target is native_result and len(node.args[3]) == 1]:
        x = node.args[3][0]
        while x.target == "contiguous" and x.args[0].meta["example_value"].is_contiguous():
            x = x.args[0]
        if x in latest and x.meta["example_value"]._version == 0 and node.args[0].op == "placeholder":
            node.update_arg(3, latest[x].args[3])
            latest[x].append(node)
        latest[x] = node


class BlockCompiler:
    def __init__(self) -> None:
        self.name, self.has_run = "", False
        self.refused: set[tuple[type, ...]] = set()  # Kinds of blocks.
        torch.compiler.allow_in_graph(native_result)
        self.compiled = torch.compile(_call, backend=self.cut, fullgraph=True, dynamic=False)

    def call(self, name: str, block: nn.Module, forward: Callable[..., object], args: Any, kwargs: Any) -> object:
        kind = tuple(map(type, block.modules()))
        if kind not in self.refused:
            self.name, self.has_run = name, False
            try:
                with _traceable(block):
                    result = self.compiled(forward, args, kwargs)
                if self.has_run:
                    return result
                _say_uncompiled(f"the block {name}", "torch.compile is turned off")
            except Exception as error:  # One that is the block's own comes again below.
                if self.has_run:
                    raise
                _say_uncompiled(f"the block {name}", error)
            self.refused.add(kind)
        return forward(*args, **kwargs)

    def cut(self, traced: fx.GraphModule, examples: object) -> Callable[..., Any]:
        from torch.fx.experimental.symbolic_shapes import has_free_symbols
        from torch.fx.passes.split_module import split_module

        values = torch.utils._pytree.tree_leaves([node.meta.get("example_value") for node in traced.graph.nodes])
        if any(has_free_symbols(x) for x in values if isinstance(x, Tensor | torch.SymInt | torch.SymFloat)):
            raise ValueError("it reads values on the host")
        _gather_siblings(traced.graph)
        numbers, number = {}, 0  # Odd ones are rhea's.
        for node in traced.graph.nodes:
            number += number % 2 != (node.target is native_result)
            numbers[node] = number
            node.target = _run_native if number % 2 else node.target
        whole = split_module(traced, traced, numbers.get, keep_original_order=True)
        for name, piece in list(whole.named_children()):
            is_native = any(node.target is _run_native for node in piece.graph.nodes)
            if not is_native and not all(map(_is_free, piece.graph.nodes)):
                setattr(whole, name, _Piece(piece, self.name))

        def run(*inputs: Any) -> Any:
            self.has_run = True
            values = [x.read() if isinstance(x, nn.Parameter) and hasattr(x, "read") else x for x in inputs]
            _shown(values)
            return _shown(whole(*values))

        return run


def _is_free(node: fx.Node) -> bool:
    """Whether it starts no kernel, so that compiling it would gain nothing."""
    if node.op != "call_method":
        return node.op in ("placeholder", "output")
    before, after = (x.meta.get("example_value") for x in (node.args[0], node))
    is_view = isinstance(before, Tensor) and isinstance(after, Tensor) and torch._C._is_alias_of(before, after)
    return is_view and not node.target.endswith("_")


def _call(forward: Callable[..., object], args: Any, kwargs: Any) -> object:
    return forward(*args, **kwargs)


@contextlib.contextmanager
def _traceable(block: nn.Module) -> Iterator[None]:
    """Dynamo sees stand-ins for the parameters. Only those that reach the graph are then read."""
    own = {part: part._parameters for part in block.modules() if part._parameters}
    for part, parameters in own.items():
        part._parameters = parameters.stand_ins()
    running.compiles = True
    try:
        limits = torch._dynamo.config.patch(recompile_limit=1024, accumulated_recompile_limit=1024)
        with limits, torch._C._SetExcludeDispatchKeyGuard(WATCHING, True):
            yield
    finally:
        running.compiles = False
        for part, parameters in own.items():
            part._parameters = parameters
