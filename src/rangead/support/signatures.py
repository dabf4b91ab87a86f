"""The parameters of a function."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from typing import Any


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Its annotations may name types that are imported for a type checker alone, which are left unresolved."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
