"""The compiled module."""

import importlib
from typing import Any

importlib.import_module("torch")  # The module needs its libraries, and its type of tensor.
native: Any = importlib.import_module("rhea._C")

Error: type[RuntimeError] = native.Error
"""A failure whose message is meant for the user."""

InputError: type[RuntimeError] = native.InputError
"""An Error for a bad config or input."""
