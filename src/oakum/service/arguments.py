"""``oakum serve --arg``: a loader whose other arguments are text, until its annotations have been read."""

import inspect
import pkgutil
from pathlib import Path
from typing import Any

from oakum.core.spelling import suggest
from oakum.service.conversion import convert, parameters_of


class LoaderWithArguments:
    """Only workers import the loader, so only they can convert."""

    def __init__(self, load: str, arguments: dict[str, str]) -> None:
        self.__name__, self._arguments = load, arguments

    def __call__(self, device: object) -> Any:
        load = pkgutil.resolve_name(self.__name__)
        parameters = parameters_of(load)
        named = {name: each for name, each in list(parameters.items())[1:] if each.kind not in _GATHERING}
        rest = next((each for each in parameters.values() if each.kind is each.VAR_KEYWORD), None)
        values = {}
        for name, text in self._arguments.items():
            if (parameter := named.get(name, rest)) is None:
                advice = suggest(name, named, f"After the device it takes: {', '.join(named) or 'nothing'}.")
                raise TypeError(
                    f"--arg names {name!r}, which is not a parameter of {self.__name__}. {advice}"
                )
            kind = parameter.annotation
            if kind is parameter.empty:
                kind = type(parameter.default) if type(parameter.default) in (bool, int, float) else str
            try:
                value = convert(text, kind, is_text=True)
            except ValueError as error:
                raise TypeError(f"--arg {name}={text!r:.80} does not fit {self.__name__}: {error}") from None
            # No shell expands "~" after "=".
            values[name] = value.expanduser() if isinstance(value, Path) else value
        return load(device, **values)


_GATHERING = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
