"""Every failure, as OpenAI's error object."""

import json
import logging
import math

from aiohttp import web
from aiohttp.typedefs import Handler

from spellproof.protocol.faults import CallerError, ValidatorFault

log = logging.getLogger(__name__)


@web.middleware
async def answer_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPException as error:  # from the router
        code = "method_not_allowed" if error.status == 405 else "unknown_url"
        message = f"There is no {request.method} {request.path[:200]}. The base URL ends in /v1."
        allowed = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else {}
        return _response(error.status, message, code, headers=allowed)
    except Exception as error:  # noqa: BLE001 (`error_response` logs what is unexpected)
        return error_response(error)


def error_response(error: Exception) -> web.Response:
    if isinstance(error, CallerError):
        headers = {"WWW-Authenticate": "Bearer"} if error.status == 401 else {}
        if error.retry_after is not None:
            headers["Retry-After"] = str(max(1, math.ceil(error.retry_after)))
        return _response(error.status, str(error), error.code, error.param, headers)
    if isinstance(error, ValidatorFault):
        return _response(503, str(error), error.code)
    log.error("a request failed", exc_info=error)
    return _response(500, "The server failed on this request. Its log has more.", "server_error")


def _response(
    status: int,
    message: str,
    code: str | None,
    param: str | None = None,
    headers: dict[str, str] | None = None,
) -> web.Response:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    if status == 429:
        kind = "insufficient_quota" if code == "insufficient_quota" else "rate_limit_error"
    body = json.dumps({"error": {"message": message, "type": kind, "param": param, "code": code}})
    return web.Response(text=body, status=status, headers=headers, content_type="application/json")
