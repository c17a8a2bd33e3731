"""Who may call: whoever has a key, or without keys any program but another site's web page."""

import hashlib
import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from .page.routes import FILES
from .refusals import ApiError
from .routes import protocol_of
from .settings import Settings

HEALTH_PATHS = ("/health", "/v1/health")


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings, on_loopback: bool) -> None:
        self._app, self._settings, self._on_loopback = app, settings, on_loopback
        self._digests = [_digest(key) for key in settings.api_keys]
        self._open_paths = {*HEALTH_PATHS, *(FILES if settings.ui else ())}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None
        if scope["type"] == "http" and scope["path"] not in self._open_paths:
            refusal = (self._check_key if self._digests else self._check_for_page)(Headers(scope=scope))
        await (protocol_of(scope["path"]).refusal(refusal) if refusal else self._app)(scope, receive, send)

    def _check_key(self, headers: Headers) -> ApiError | None:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = _digest(bearer.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", ""))
        # Digests have one length and every one is compared, so the time taken tells nothing about a key.
        if sum(hmac.compare_digest(offered, digest) for digest in self._digests):
            return None
        message = "The API key is missing or wrong. Send it in the header `Authorization: Bearer KEY`."
        return ApiError(401, message, code="invalid_api_key")

    def _check_for_page(self, headers: Headers) -> ApiError | None:
        """Any site that the user visits can make the browser post to this server, or point its own name here."""
        origin, allowed = headers.get("origin"), self._settings.cors_origins
        address = headers.get("host", "localhost").lower()
        host = re.sub(r":\d*$", "", address).removesuffix(".")
        is_ours = _cannot_be_rebound(host) or host in (self._settings.host.lower(), *self._settings.allowed_hosts)
        if origin is not None and "*" not in allowed and origin.lower() not in allowed:
            if not (self._settings.ui and origin.lower() in (f"http://{address}", f"https://{address}")):
                message = f"Pages from {origin} may not call this server. Allow them with --cors-origins."
                return ApiError(403, message, code="origin_not_allowed")
            if not is_ours:  # a rebound name looks like our own page, so here neither * nor a public address admits it
                return _unknown_host(host)
        if origin is None and headers.get("content-type", "").lower().startswith("text/plain"):
            message = "A body of type text/plain may be a web form. Send `Content-Type: application/json`."
            return ApiError(415, message)
        if self._on_loopback and not is_ours and "*" not in self._settings.allowed_hosts:
            return _unknown_host(host)
        return None


def _unknown_host(host: str) -> ApiError:
    remedy = "Use localhost or an address, admit that name with --allowed-hosts, or set a key"
    message = f"Without --api-key this server does not answer to the name {host}. {remedy}."
    return ApiError(403, message, code="host_not_allowed")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _cannot_be_rebound(host: str) -> bool:
    try:
        ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return True
