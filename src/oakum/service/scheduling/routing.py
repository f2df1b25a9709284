"""Which devices a request may run on."""

from oakum.service.protocol import CPU, Rules
from oakum.service.scheduling.pool import Pool
from oakum.service.scheduling.queue import Route
from oakum.service.scheduling.state import Request
from oakum.service.scheduling.versions import Version


class Router:
    """It holds for as long as ``outlook(version)`` stays the same."""

    def __init__(self, version: Version, rules: Rules) -> None:
        self.outlook = outlook(version)
        self._version, self._rules = version, rules
        self._routes: dict[tuple[str | None, str | None, bool, bool, int], Route] = {}

    def route(self, request: Request) -> Route:
        method = request.method if request.method in self._version.methods else None
        # A GPU that the service does not have was chosen for some other work of the caller's.
        key = (
            method,
            request.device if request.device in self._version.pools else None,
            request.has_overflowed,
            request.is_suspect,
            request.priority,
        )
        if (route := self._routes.get(key)) is None:
            route = self._routes[key] = self._make(*key[:3])
            route.is_for_suspects, route.priority = request.is_suspect, request.priority
        return route

    def _make(self, method: str | None, chosen: str | None, has_overflowed: bool) -> Route:
        pools = self._version.pools
        rules = self._rules if method is None else self._version.methods[method]
        wanted = [pool.device for pool in self._version.primary]
        wanted = [chosen] if chosen else [each for each in wanted if each in (rules.devices or ())] or wanted
        devices = tuple(device for device in wanted if not pools[device].is_down)
        has_cpu = not pools[CPU].is_down
        if not devices and rules.fallback and has_cpu:
            return Route(rules, (CPU,), (wanted[0], "unavailable"))
        if not devices:
            return Route(rules, (), problem=pools[wanted[0]].trouble)
        if has_overflowed and has_cpu and CPU not in devices:
            return Route(rules, (*devices, CPU), (devices[0], "busy"))
        return Route(rules, devices, is_starting=all(_is_starting(pools[device]) for device in devices))


def outlook(version: Version) -> object:
    """All that routes depend on."""
    return (
        version,
        version.methods,
        [(pool.is_down and pool.trouble, _is_starting(pool)) for pool in version.pools.values()],
    )


def _is_starting(pool: Pool) -> bool:
    return pool.is_starting or not pool.is_awake
