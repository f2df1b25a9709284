"""Acts on a framework when the user imports it, without importing it for them."""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], None]


def imported(name: str) -> Any:
    """The module, or None if nobody has imported it. It waits for an import that another thread has begun."""
    return None if sys.modules.get(name) is None else importlib.import_module(name)


def when_imported(name: str, action: Action) -> None:
    """Runs ``action(module)`` now if the module is imported, else as the last step of its import."""
    if (module := imported(name)) is not None:
        action(module)
        return
    _watcher.actions.setdefault(name, []).append(action)
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)


class _Watcher:
    def __init__(self) -> None:
        self.actions: dict[str, list[Action]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.actions:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _ActingLoader(spec)  # type: ignore[assignment]
                return spec
        return None


class _ActingLoader:
    """The action stays due until an import succeeds: a spec may be asked for and never loaded."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for action in _watcher.actions.pop(self._spec.name, ()):
            action(module)


_watcher = _Watcher()
