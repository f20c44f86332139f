"""From a request's bytes to typed values, or to an error that names the field."""

import asyncio
import codecs
import re
from typing import Any, TypeVar

import msgspec
import numpy as np
from aiohttp import web

from spellproof.protocol.faults import CallerError
from spellproof.validator.api.limits import (
    BODY_SECONDS,
    MAX_BODY_BYTES,
    MAX_JSON_CONTAINERS,
    MAX_JSON_DEPTH,
    MAX_JSON_VALUES,
)

Fields = dict[str, Any]

_T = TypeVar("_T")

_NOT_STRUCTURE = bytes({*range(256)} - {*b'"[]{},'})
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[[*b"[{"]], _DEPTH_CHANGE[[*b"]}"]] = 1, -1

# What slicing a JavaScript string can leave at its end. The parser would only say "truncated".
_HALF_CHARACTER = re.compile(rb"\\u[dD][89abAB][0-9a-fA-F]{2}(?!\\u[dD][c-fC-F])")

_FAULT_PATH = re.compile(r" - at (?:`key` in )?`\$\.?(.*?)(?:\[\.\.\.\])?`$")


async def read_body(request: web.Request) -> bytes:
    try:
        if (request.content_length or 0) <= MAX_BODY_BYTES:
            async with asyncio.timeout(None if request.content.is_eof() else BODY_SECONDS):
                return await request.read()
    except web.HTTPRequestEntityTooLarge:
        pass  # it was chunked or compressed, so its size was not stated
    except web.RequestPayloadError:
        raise CallerError(
            "The request body does not match its Content-Encoding or Transfer-Encoding.",
            code="invalid_json",
        ) from None
    except TimeoutError:
        raise CallerError(
            f"The request body did not arrive within {BODY_SECONDS:g} seconds.",
            status=408,
            code="request_timeout",
        ) from None
    raise CallerError(
        f"The request body is over the limit of {MAX_BODY_BYTES // 2**20} MiB.",
        status=413,
        code="request_too_large",
    )


def parse_object(document: bytes) -> Fields:
    _check_shape(document)
    try:
        parsed = msgspec.json.decode(document.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        at = error.start + len(codecs.BOM_UTF8) * document.startswith(codecs.BOM_UTF8)
        raise CallerError(
            f"The request body is not UTF-8 (byte {at}). Send it as UTF-8.", code="invalid_json"
        ) from None
    except msgspec.DecodeError as error:
        cause = str(error)
        if half := _HALF_CHARACTER.search(document.replace(b"\\\\", b"")):
            cause = f"{half[0].decode()} is half of a surrogate pair, so a character was cut in two"
        raise CallerError(
            f"The request body is not valid JSON: {cause}.", code="invalid_json"
        ) from None
    if not isinstance(parsed, dict):
        raise CallerError("The request body must be a JSON object.", code="invalid_json")
    return parsed


def convert(fields: Fields, shape: type[_T]) -> _T:
    """`fields` as a `shape`, whose types and bounds are checked. Other keys are ignored."""
    try:
        return msgspec.convert(fields, shape, str_keys=True)
    except msgspec.ValidationError as error:
        problem, *path = _FAULT_PATH.split(str(error))
        raise invalid(path[0] if path else None, problem[:1].lower() + problem[1:200]) from None


def invalid(param: str | None, problem: str) -> CallerError:
    subject = f"'{param}'" if param else "request"
    return CallerError(f"Invalid {subject}: {problem}.", code="invalid_value", param=param)


def missing(param: str) -> CallerError:
    return CallerError(
        f"Missing required parameter: '{param}'.", code="missing_required_parameter", param=param
    )


def _check_shape(document: bytes) -> None:
    """Refuse a document that is too deep or has too many values, before any of it is built."""
    marks = document.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    if len(marks) <= MAX_JSON_VALUES and marks.count(b"[") + marks.count(b"{") <= MAX_JSON_DEPTH:
        return
    codes = np.frombuffer(marks, np.uint8)
    quotes = codes == ord('"')
    codes = codes[~(np.logical_xor.accumulate(quotes) | quotes)]
    closed = np.count_nonzero((codes == ord("]")) | (codes == ord("}")))
    # Each value follows a comma or an opening bracket.
    for count, most, kind in (
        (len(codes) - closed, MAX_JSON_VALUES, "values"),
        (closed, MAX_JSON_CONTAINERS, "arrays and objects"),
    ):
        if count > most:
            raise CallerError(
                f"The request holds more than {most} JSON {kind}.",
                status=413,
                code="request_too_large",
            )
    if _DEPTH_CHANGE[codes].cumsum(dtype=np.int32).max(initial=0) > MAX_JSON_DEPTH:
        raise CallerError(
            f"The request nests JSON more than {MAX_JSON_DEPTH} levels deep.", code="invalid_json"
        )
