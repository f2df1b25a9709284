"""Who may call: whoever has the token, or with no token any program that is not a web page."""

import functools
import hmac
import ipaddress
import re

from oakum.http.errors import Refusal
from oakum.http.exchange import Exchange


def check(exchange: Exchange, token: str | None, *, any_host: bool) -> None:
    if token is not None:
        scheme, _, given = exchange.header(b"authorization").partition(" ")
        if not (
            scheme.lower() == "bearer"
            and hmac.compare_digest(given.strip().encode("latin-1"), token.encode())
        ):
            text = "Send the server's token, in the header Authorization: Bearer TOKEN."
            raise Refusal(401, "Unauthorized", text, {"www-authenticate": "Bearer"})
        return
    host, origin = exchange.header(b"host").lower(), exchange.header(b"origin").lower()
    is_foreign = exchange.header(b"sec-fetch-site") in ("cross-site", "same-site")
    if (origin and origin.partition("://")[2] != host) or (
        is_foreign and exchange.header(b"sec-fetch-mode") != "navigate"
    ):
        raise Refusal(403, "Forbidden", "A web page may not call this server, unless it has a token.")
    # A page can point its own name at loopback, and then counts as this server's origin.
    address = (exchange.scope.get("server") or ("",))[0]
    if not any_host and host and is_loopback(address) and not _names_loopback(host):
        text = "Call this server as localhost or 127.0.0.1. Behind a proxy, give it a token or --no-auth."
        raise Refusal(403, "Forbidden", text)


@functools.lru_cache(64)
def _names_loopback(host_and_port: str) -> bool:
    return is_loopback(re.sub(r":\d*$", "", host_and_port))


@functools.lru_cache(64)
def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.removeprefix("[").removesuffix("]"))
    except ValueError:
        return host.lower().removesuffix(".") == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
