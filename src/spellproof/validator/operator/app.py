"""The operator's routes. Each needs the operator's key, and none changes anything."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from aiohttp import BasicAuth, web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry
from prometheus_client.aiohttp import make_aiohttp_handler
from sqlalchemy import Connection

from spellproof.validator.operator.dossier import read_dossier
from spellproof.validator.operator.feed import Vocabularies, read_feed
from spellproof.validator.operator.overview import RECENT_MISSES, read_overview
from spellproof.validator.operator.pages import CONTENT_POLICY, templates
from spellproof.validator.operator.payroll import Payroll
from spellproof.validator.store.database import Database, StoreError

_HEADERS = {
    "Content-Security-Policy": f"{CONTENT_POLICY}; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",  # evidence holds callers' prompts
}


def make_operator_app(
    database: Database,
    key: str,
    metrics: CollectorRegistry,
    vocabularies: Vocabularies | None = None,
) -> web.Application:
    """Tokens of a release that is not in `vocabularies` are shown by their ids alone."""
    routes = _Routes(database, vocabularies or {})

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not secrets.compare_digest(_offered_key(request), key.encode()):
            raise web.HTTPUnauthorized(
                text="Give the key in STATE/operator.key, as the password or as a bearer token.\n",
                headers={"WWW-Authenticate": 'Basic realm="Spellproof operator", charset="UTF-8"'},
            )
        response = await handler(request)
        response.headers.update(_HEADERS)
        return response

    app = web.Application(middlewares=[guard])
    app.router.add_get("/", routes.network_page)
    app.router.add_get("/miners/{release:[0-9a-f]+}/{miner:[0-9A-Za-z]+}", routes.miner_page)
    app.router.add_get("/status", routes.status)
    app.router.add_get("/feed", routes.feed)
    app.router.add_get("/metrics", make_aiohttp_handler(metrics))
    app.on_cleanup.append(routes.close)
    return app


def _offered_key(request: web.Request) -> bytes:
    """A browser asks for a password and keeps it to this port, which a cookie would not be."""
    header = request.headers.get("Authorization", "")
    offered = header.partition(" ")[2].strip()
    with contextlib.suppress(ValueError):
        offered = BasicAuth.decode(header).password.strip()
    return offered.encode(errors="backslashreplace")


class _Routes:
    def __init__(self, database: Database, vocabularies: Vocabularies) -> None:
        self._database = database
        self._vocabularies = vocabularies
        self._templates = templates()
        self._payroll = Payroll()
        # One thread, so that however many pages are open, callers' work keeps the others.
        self._reader = ThreadPoolExecutor(1, "operator")

    async def network_page(self, _: web.Request) -> web.Response:
        def render(db: Connection) -> str:
            return self._page(db, "network.html", overview=read_overview(db, time.time()))

        return await self._answer("text/html", render)

    async def miner_page(self, request: web.Request) -> web.Response:
        release, miner = request.match_info["release"], request.match_info["miner"]

        def render(db: Connection) -> str:
            if dossier := read_dossier(db, self._vocabularies, release, miner, time.time()):
                return self._page(db, "miner.html", dossier=dossier)
            raise web.HTTPNotFound(text="This validator knows no such miner on that release.\n")

        return await self._answer("text/html", render)

    async def status(self, _: web.Request) -> web.Response:
        return await self._json(lambda db: read_overview(db, time.time()))

    async def feed(self, request: web.Request) -> web.Response:
        given = request.query.get("after")
        if given is not None and not (given.isdecimal() and len(given) < 19):
            raise web.HTTPBadRequest(text="`after` is the number of the last entry you have.\n")
        after = None if given is None else int(given)
        return await self._json(lambda db: read_feed(db, self._vocabularies, after))

    async def close(self, _: web.Application) -> None:
        self._reader.shutdown(wait=False, cancel_futures=True)

    def _page(self, db: Connection, name: str, **values: Any) -> str:
        self._payroll.refresh(db)
        template = self._templates.get_template(name)
        return template.render(payroll=self._payroll, most_misses=RECENT_MISSES, **values)

    async def _json(self, read: Callable[[Connection], object]) -> web.Response:
        return await self._answer(
            "application/json", lambda db: msgspec.json.encode(read(db)).decode()
        )

    async def _answer(self, kind: str, render: Callable[[Connection], str]) -> web.Response:
        loop = asyncio.get_running_loop()
        try:
            text = await loop.run_in_executor(self._reader, self._database.read, render)
        except StoreError as error:
            raise web.HTTPServiceUnavailable(text=f"{error}\n") from None
        return web.Response(text=text, content_type=kind)
