"""Optional dependencies."""

from importlib.util import find_spec


def require(extra: str, *modules: str) -> None:
    """Raise, with the install command, unless the extra's modules are there."""
    for module in modules:
        if find_spec(module) is None:
            raise ModuleNotFoundError(
                f'This needs {module}. In a clone of rangead, run: pip install ".[{extra}]"', name=module
            )
