"""What a ``build`` does to its process besides returning an object. Workers that skip it get the same."""

import logging
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from oakum.core.modules import namespace_of, user_modules
from oakum.frameworks import generators, switches
from oakum.service.transport import namespaces
from oakum.service.transport.digests import Digester
from oakum.service.variables import Changes, change, changes_from

#: A variable's name, after a module's name, an adopted namespace's key, or None for the closure of ``build``.
Variable = tuple[str | namespaces.Key | None, str]


class Settings(NamedTuple):
    """These come before the object is unpickled, since that may import what reads them."""

    variables: Changes
    path: list[str]
    looked_up: list[str]
    switches: switches.Switches
    generators: generators.States

    def apply(self) -> None:
        change(self.variables)
        for entry in self.path:
            if entry not in sys.path:
                sys.path.insert(self.path.index(entry), entry)
        for name in self.looked_up:
            getattr(sys.modules["__main__"], name)


class Watch:
    """Make it before ``build`` runs."""

    def __init__(self, build: Callable[[], object]) -> None:
        self._build = build
        self._environment, self._path = dict(os.environ), list(sys.path)
        self._switches, self._generators = switches.read(), generators.read()
        self._digests = {variable: digest for variable, digest, _ in self._read()}
        self._homes = {None, *namespaces.adopted, *user_modules(), "__main__"}

    def settings(self) -> Settings:
        return Settings(
            changes_from(self._environment),
            list(sys.path) if sys.path != self._path else [],
            list(namespaces.looked_up),
            switches.changes_from(self._switches),
            {name: state for name, state in generators.read().items() if state != self._generators.get(name)},
        )

    def variables(self) -> dict[Variable, object]:
        """Those of the user's code that have changed."""
        changed = {}
        for variable, digest, value in self._read():
            if variable[0] in self._homes and self._digests.get(variable, b"") != digest:
                if digest is not None:
                    changed[variable] = value
                else:
                    logging.getLogger("oakum").warning(
                        "The build of shared_weights set %s, which cannot be pickled, so other workers will "
                        "not have it. Set it in load.",
                        variable[1],
                    )
        return changed

    def _read(self) -> Iterator[tuple[Variable, bytes | None, object]]:
        digester = Digester(by_address=True)
        spaces: dict[int, tuple[Any, dict[str, Any]]] = {
            id(values): (name, values) for name, values in user_modules().items()
        }
        spaces |= {id(each.values): (key, each.values) for key, each in namespaces.adopted.items()}
        closure = {name: cell.cell_contents for name, cell in _cells(self._build).items() if _is_set(cell)}
        for home, values in [*spaces.values(), (None, closure)]:
            for name, value in list(values.items()):
                if not name.startswith("__") and not (home and isinstance(value, type | types.FunctionType)):
                    yield (home, name), digester.of_value(value)[0], value


def apply(settings: Settings, variables: dict[Variable, object], build: Callable[[], object]) -> None:
    """After the object has been unpickled."""
    switches.apply(settings.switches)
    generators.restore(settings.generators)
    cells = _cells(build)
    for (home, name), value in variables.items():
        if home is None:
            if cell := cells.get(name):
                cell.cell_contents = namespaces.merge(cell.cell_contents, value) if _is_set(cell) else value
        elif values := _values_of(home):
            values[name] = namespaces.merge(values.get(name), value)


def _values_of(home: str | namespaces.Key) -> dict[str, Any] | None:
    if isinstance(home, str):
        return namespace_of(sys.modules.get(home))
    return namespaces.adopted[home].values if home in namespaces.adopted else None


def _cells(build: object) -> dict[str, types.CellType]:
    """The variables of ``load`` that it can reach, also through the functions among them."""
    cells: dict[str, types.CellType] = {}
    due = [build]
    while due:
        function = due.pop()
        if isinstance(function, types.FunctionType):
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                if name not in cells:
                    cells[name] = cell
                    due += [cell.cell_contents] if _is_set(cell) else []
    return cells


def _is_set(cell: types.CellType) -> bool:
    return cell != types.CellType()
