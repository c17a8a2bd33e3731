"""Reads a request's body, and explains what is wrong with it."""

import codecs
import difflib
import math
import re
import reprlib
from collections.abc import Mapping
from typing import Any, TypeVar

from fastapi import Request
from pydantic import ValidationError
from pydantic_core import from_json

from ..refusals import ApiError
from ..settings import MOST_NESTING
from .foreign_fields import without_foreign
from .schemas import Fields

Schema = TypeVar("Schema", bound=Fields)


async def read_body(request: Request, most_mib: int) -> bytes:
    body = bytearray()
    if int(request.headers.get("content-length", 0)) <= most_mib << 20:
        async for chunk in request.stream():  # a chunked body states no length
            body += chunk
            if len(body) > most_mib << 20:
                break
        else:
            return bytes(body)
    message = f"The request is larger than {most_mib} MiB. Send less, or raise the server's --max-body-mib."
    raise ApiError(413, message, code="request_too_large")


def parse_body(body: bytes, schema: type[Schema]) -> Schema:
    """A null is the same as a field left out."""
    given = {name: value for name, value in _json_object(body).items() if value is not None}
    return checked_fields(without_foreign(given, schema.model_fields), schema)


def checked_fields(given: Mapping[str, Any], schema: type[Schema]) -> Schema:
    unknown: dict[str, None] = {}
    try:
        fields = schema.model_validate(given, context=unknown)
    except ValidationError as error:
        raise _explained(error) from None
    fields.ignore(*unknown)
    return fields


def refuse_ignored(fields: Fields) -> None:
    known = type(fields).model_fields
    for name in (name[:100] for name in fields.ignored):
        close = difflib.get_close_matches(name, known.keys() - {name}, 1, cutoff=0.75)
        hint = f"Did you mean {close[0]}?" if close else "Leave it out."
        message = f"The field {name!r} would be ignored, which --strict forbids. {hint}"
        raise ApiError(400, message, code="unknown_parameter", param=name)


def _json_object(body: bytes) -> dict[str, Any]:
    too_deep = ApiError(400, f"The request is nested more than {MOST_NESTING} levels deep. Flatten it.")
    try:
        value = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        if "recursion" in str(error):
            raise too_deep from None
        message = f"The request is not valid JSON: {error}. It must be UTF-8, with no NaN and no lone surrogate."
        raise ApiError(400, message, code="invalid_json") from None
    if not isinstance(value, dict):
        raise ApiError(400, f"The request is {reprlib.repr(value)}; it must be a JSON object.", code="invalid_json")
    level: list[Any] = [value]
    for _ in range(MOST_NESTING):
        items = [item for parent in level for item in (parent.values() if isinstance(parent, dict) else parent)]
        if math.inf in items or -math.inf in items:
            raise ApiError(400, "The request has a number too large for a float. Lower it.", code="invalid_json")
        level = [item for item in items if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return value


def _explained(error: ValidationError) -> ApiError:
    fault = error.errors(include_url=False)[0]
    name = ".".join(map(str, fault["loc"]))[:100]
    if fault["type"] == "missing":
        return ApiError(400, f"The request needs the field {name}.", code="missing_required_parameter", param=name)
    rule = re.sub(r"^\w+ should", "it must", fault["msg"].removeprefix("Value error, "))
    rule = "it must be an object" if fault["type"] in ("model_type", "dict_type") else rule
    message = f"{name} is {reprlib.repr(fault['input'])}; {rule[:1].lower()}{rule[1:]}."
    return ApiError(400, message, code="invalid_value", param=name)
