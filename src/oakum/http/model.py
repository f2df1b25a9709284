"""The service, as the routes see it."""

import asyncio
import math
import time
from collections.abc import Iterable
from typing import Any

from oakum.core.errors import Busy, Unavailable
from oakum.http.errors import Refusal
from oakum.service.client.client import Client
from oakum.service.health import Health
from oakum.service.protocol import DESCRIBE, MOST_PRIORITY, Extras
from oakum.service.status import Summary

_LOOK_SECONDS = 0.02


class Model:
    def __init__(self, client: Client[..., Any], name: str | None, expose: Iterable[str]) -> None:
        self._client, self._name = client, name
        # What /call reaches is the client's own method, if it is a view of one.
        self._exposed = {"": client._method} | {
            each: each for each in (client.method(each)._method for each in expose)
        }
        self._summary = Summary()
        """The last that had a loaded worker."""
        self._described: tuple[object, dict[str, Any]] = None, {}

    @property
    def version(self) -> int:
        return self._summary.version

    async def name(self) -> str:
        """By default its module's."""
        if self._name is None:
            self._name = (await asyncio.to_thread(self._look))[1].name.partition(":")[0] or None
        if self._name is None:
            raise Unavailable(f"{self._client._handle.name} is not being served.")
        return self._name

    async def health(self) -> Health:
        return await asyncio.to_thread(self._client.health)  # A silent server holds it up.

    async def yields(self) -> dict[str, bool]:
        """For each route's method, whether it streams. Only a worker can tell, so it waits for the first."""
        session = self._client._handle.session
        if (connection := session and session.connection) and (page := connection.page):
            self._remember(page.summary())
        began = time.monotonic()
        while (known := self._summary.yields) is None:
            health, summary = await asyncio.to_thread(self._look)
            self._remember(summary)
            plan = self._client._handle.start().plan
            wait = plan.rules.wait if plan and not plan.rules.fallback else None
            if summary.yields is not None:
                continue
            if health.state in ("failed", "closed"):
                raise Unavailable(health.reason or f"{self._client._handle.name} is {health.state}.")
            if time.monotonic() > began + (math.inf if wait is None else wait):
                raise Busy(f"No worker had finished loading after wait={wait:g} s.")
            await asyncio.sleep(_LOOK_SECONDS)
        return {route: known[method] for route, method in self._exposed.items() if method in known}

    async def find(self, route: str) -> bool:
        """Whether it streams. Raises a 404 for a method that is not exposed, or does not exist."""
        if route not in self._exposed or (is_stream := (await self.yields()).get(route)) is None:
            where = (
                ", ".join(f"/call/{each}".rstrip("/") for each in self._exposed if each != route) or "none"
            )
            raise Refusal(404, "NotFound", f"No such method is served. The others are: {where}.")
        return is_stream

    def view(self, route: str, extras: Extras, wait: float | None = None) -> Client[..., Any]:
        own = self._client
        extras.priority = extras.priority or (own._extras.priority if own._extras else 0)
        return own._view(_method=self._exposed[route], _extras=extras, _wait=wait or own._wait)

    async def describe(self) -> dict[str, Any]:
        """By route. It asks a worker, once for each version."""
        routes = list(await self.yields())
        if self._described[0] != (version := (self._summary.began, self.version)):
            view = self._client._view(
                _method=DESCRIBE, _wait=math.inf, _extras=Extras(priority=MOST_PRIORITY)
            )
            found = await view.acall([self._exposed[route] for route in routes])
            self._described = version, {route: found[self._exposed[route]] for route in routes}
        return self._described[1]

    def _remember(self, summary: Summary) -> None:
        if summary.yields is not None:
            self._summary = summary

    def _look(self) -> tuple[Health, Summary]:
        self._client._handle.start()
        health, page = self._client._look()
        return health, page.summary() if page else Summary()
