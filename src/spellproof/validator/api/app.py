"""The routes."""

from collections.abc import AsyncIterable, Sequence
from dataclasses import dataclass
from functools import partial

from aiohttp import web

from spellproof.protocol.faults import CallerError
from spellproof.protocol.job import Token
from spellproof.validator.api.body import read_body
from spellproof.validator.api.errors import answer_errors
from spellproof.validator.api.limits import MAX_BODY_BYTES
from spellproof.validator.api.model import Catalogue, ServedModel
from spellproof.validator.api.plan import Plan
from spellproof.validator.api.pool import Pool
from spellproof.validator.api.reply import CHAT, COMPLETIONS, Endpoint, ReplyWriter
from spellproof.validator.api.turn_reply import writer_for
from spellproof.validator.api.warden import Warden
from spellproof.validator.api.wire import Burst, Patience, Wire
from spellproof.validator.service import Delivery, Order, Reply, Service

__all__ = ["Patience", "ServedModel", "make_app"]

# A body of this size is tokenized in about a millisecond. Larger ones leave the event loop.
_INLINE_BODY_BYTES = 2048
# So that one huge prompt delays no other, while few enough are in memory at once.
_PLANNING_THREADS = 4


def make_app(
    service: Service, models: Sequence[ServedModel], patience: Patience | None = None
) -> web.Application:
    api = _Api(service, Catalogue(models), patience or Patience())
    app = web.Application(middlewares=[answer_errors], client_max_size=MAX_BODY_BYTES)
    app.router.add_post("/v1/chat/completions", partial(api.complete, CHAT))
    app.router.add_post("/v1/completions", partial(api.complete, COMPLETIONS))
    app.router.add_get("/v1/models", api.list_models)
    app.router.add_get("/v1/models/{name:.+}", api.show_model)
    app.router.add_get("/v1/receipts/{id:[0-9A-Za-z_-]{1,64}}", api.show_receipt)
    app.router.add_get("/health", api.health)
    app.on_cleanup.append(api.close)
    return app


class _Api:
    def __init__(self, service: Service, catalogue: Catalogue, patience: Patience) -> None:
        self._service = service
        self._catalogue = catalogue
        self._patience = patience
        self._planners = Pool(_PLANNING_THREADS, "planner")
        self._warden = Warden()
        self._burst = Burst()

    async def complete(self, endpoint: Endpoint, request: web.Request) -> web.StreamResponse:
        key = await self._authenticate(request)
        plan = await self._plan(endpoint, await read_body(request))
        options, constraint, grammars = plan.options, plan.constraint, plan.model.grammars
        if constraint:
            await self._warden.admit(constraint, grammars, key)
        writer = writer_for(endpoint, plan)
        order = Order(
            id=writer.id,
            key=key,
            release=plan.model.release.id,
            choices=plan.choices,
            prompt_tokens=plan.prompt_tokens,
            audit_first=options.audit_first,
        )
        wire = Wire(request, writer.id, options, self._patience, self._burst)
        try:
            async with self._service.serve(order) as reply:
                wire.keep_alive()
                deliveries: AsyncIterable[Delivery] = reply
                if constraint:
                    deliveries = self._warden.follow(reply, constraint, grammars, writer.has_ended)
                else:
                    reply.bypass(_Outlet(writer, reply, wire))
                async for delivery in deliveries:
                    if data := writer.add(*delivery, reply):
                        await wire.send(data)
            return await wire.end(writer.end())
        except Exception as error:  # noqa: BLE001 (the wire knows if a status was already sent)
            return await wire.fail(error)
        finally:
            wire.stop_keep_alive()

    async def list_models(self, request: web.Request) -> web.Response:
        await self._authenticate(request)
        models = [self._catalogue.describe(name) for name in self._catalogue.names]
        return web.json_response({"object": "list", "data": models})

    async def show_model(self, request: web.Request) -> web.Response:
        await self._authenticate(request)
        return web.json_response(self._catalogue.describe(request.match_info["name"]))

    async def show_receipt(self, request: web.Request) -> web.Response:
        key = await self._authenticate(request)
        return web.json_response(await self._service.receipt(key, request.match_info["id"]))

    async def health(self, _: web.Request) -> web.Response:
        ready = self._service.ready_miners
        body = {"status": "ok" if ready else "unavailable", "ready_miners": ready}
        return web.json_response(body, status=200 if ready else 503)

    async def close(self, _: web.Application) -> None:
        self._planners.close()
        self._warden.close()

    async def _authenticate(self, request: web.Request) -> int:
        scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secret.strip() or not secret.isprintable():
            raise CallerError(
                "Send your API key in the header 'Authorization: Bearer KEY'.",
                status=401,
                code="invalid_api_key",
            )
        return await self._service.authenticate(secret.strip())

    async def _plan(self, endpoint: Endpoint, body: bytes) -> Plan:
        choose = self._catalogue.chooser(self._service.room)
        if len(body) <= _INLINE_BODY_BYTES:
            return endpoint.plan(body, choose)
        return await self._planners.alone(partial(endpoint.plan, body, choose))


@dataclass(slots=True)
class _Outlet:
    writer: ReplyWriter
    reply: Reply
    wire: Wire

    def take(self, choice: int, tokens: list[Token]) -> bool:
        if not self.wire.is_clear:
            return False
        if data := self.writer.add(choice, tokens, None, self.reply):
            self.wire.queue(data)
        return True
