"""What models and rules in Python share: their files, their options, and the watch for waits on the host."""

import importlib.util
import sys
import typing
import warnings
from collections.abc import Callable
from pathlib import Path

from rhea.native import InputError

OPTION_TYPES = (bool, int, float, str)
HOST_WAIT = "called a synchronizing CUDA operation"
_shown: set[str] = set()
_plugins: set[Path] = set()


def options_of(owner: object, without: type = object) -> dict[str, object]:
    """The annotated attributes of a class or its instance, apart from those that it has from `without`."""
    kind_of_owner = owner if isinstance(owner, type) else type(owner)
    options = {}
    for name, kind in typing.get_type_hints(kind_of_owner).items():
        if kind in OPTION_TYPES and name not in typing.get_type_hints(without):
            if not hasattr(owner, name):
                raise InputError(f"the option {name} of {kind_of_owner.__name__} needs a default")
            options[name] = kind(getattr(owner, name))  # As in `mu: float = 1`.
    return options


def call_watched(function: Callable[..., object], *inputs: object) -> tuple[object, list[str]]:
    """Also returns the lines at which the host has waited for the device. torch's warnings would not reach C++."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", HOST_WAIT)
        result = function(*inputs)
    waits = []
    for warning in caught:
        text = str(warning.message)
        if text.startswith(HOST_WAIT):
            waits.append(f"line {warning.lineno} of {warning.filename}")
        elif text not in _shown:
            _shown.add(text)
            warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)
    return result, waits


def load_plugin(path: str) -> None:
    """Runs a file of job.plugins, once in a process."""
    file = Path(path).resolve()
    if not file.is_file():
        raise InputError(f"job.plugins: there is no file {path}")
    if file not in _plugins:
        spec = importlib.util.spec_from_file_location(f"rhea_plugin_{len(_plugins)}", file)
        assert spec and spec.loader  # Every .py file has both.
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        sys.path.append(str(file.parent))  # For the files beside it.
        spec.loader.exec_module(module)
        _plugins.add(file)
