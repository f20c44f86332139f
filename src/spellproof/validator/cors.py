"""Lets pages on the operator's chosen origins call the API from a browser."""

from aiohttp import web
from aiohttp.typedefs import Handler

_PREFLIGHT_SECONDS = 3600


def allow_origins(app: web.Application, listed: str) -> None:
    origins = {origin.strip().rstrip("/").lower() for origin in listed.split(",")} - {""}

    def is_allowed(request: web.Request) -> bool:
        origin = request.headers.get("Origin")
        return origin is not None and ("*" in origins or origin in origins)

    @web.middleware
    async def preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method != "OPTIONS" or not is_allowed(request):
            return await handler(request)
        headers = {
            "Access-Control-Allow-Methods": "GET, POST",
            "Access-Control-Allow-Headers": "Authorization, *",  # the star leaves that one out
            "Access-Control-Max-Age": str(_PREFLIGHT_SECONDS),
        }
        return web.Response(status=204, headers=headers)

    async def mark(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.add("Vary", "Origin")
        if is_allowed(request):
            origin = "*" if "*" in origins else request.headers["Origin"]
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "Retry-After, X-Request-Id"

    if origins:
        app.middlewares.insert(0, preflight)
        app.on_response_prepare.append(mark)
