"""The parameters of a user's function."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from typing import Any


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Its annotations may name types that are imported for a type checker alone, so they are not evaluated."""
    return inspect.signature(function, annotation_format=Format.STRING).parameters
