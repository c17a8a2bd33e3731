"""The page's routes. None of them needs a model."""

import asyncio
from importlib.resources import files
from pathlib import PurePath

from fastapi import FastAPI, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from ..encoding import json_bytes
from ..fields.bodies import parse_body, read_body
from ..fields.schemas import Fields
from .markdown import to_html

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
FILES = {
    "/" if file.name == "index.html" else f"/page/{file.name}": file
    for file in (files(__package__) / "static").iterdir()
    if PurePath(file.name).suffix in _TYPES
}
"""They are the same on every server, so anyone may fetch them."""

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",  # or a link in a reply would tell its host
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


class _MarkdownFields(Fields):
    text: str


def add_page(app: FastAPI, max_body_mib: int) -> None:
    def add_file(path: str, content: bytes, media_type: str) -> None:
        @app.api_route(path, methods=["GET", "HEAD"], include_in_schema=False)
        async def file() -> Response:
            return Response(content, headers=_HEADERS, media_type=media_type)

    for path, file in FILES.items():
        add_file(path, file.read_bytes(), _TYPES[PurePath(file.name).suffix])

    one_at_a_time = asyncio.Lock()  # rendering competes with the engine for the interpreter

    @app.post("/page/markdown", include_in_schema=False)
    async def markdown(request: Request) -> Response:
        try:
            body = await read_body(request, min(max_body_mib, 1))
        except ClientDisconnect:
            return Response(status_code=499)
        async with one_at_a_time:
            html = await run_in_threadpool(lambda: to_html(parse_body(body, _MarkdownFields).text))
        return Response(json_bytes({"html": html}), headers=_HEADERS, media_type="application/json")
