"""The operator's side of a rig, and miners that give it something to show."""

from contextlib import aclosing

import aiohttp
from msgspec.structs import replace
from prometheus_client import CollectorRegistry, ProcessCollector

from spellproof.host.listener import LOOPBACK, bind, serve
from spellproof.soak.scripted import ScriptedEngine
from spellproof.validator.daemon import url_of
from spellproof.validator.operator.app import make_operator_app
from tests.validator.rig import Rig, model

OPERATOR_KEY = "operator-key"


class Misspeller(ScriptedEngine):
    """Gives the fourth token of each job other bytes."""

    forgery = b"\xffFORGED"

    async def generate(self, job):
        async with aclosing(super().generate(job)) as tokens:
            count = 0
            async for token in tokens:
                count += 1
                yield replace(token, spelling=self.forgery) if count == 4 else token


async def operator_side(rig: Rig) -> tuple[str, aiohttp.ClientSession]:
    """Its URL, and a client that has the key."""
    metrics, listener = CollectorRegistry(), bind(LOOPBACK, 0)
    ProcessCollector(registry=metrics)
    vocabularies = {model().release.id: model().vocabulary}
    app = make_operator_app(rig.database, OPERATOR_KEY, metrics, vocabularies)
    await rig.exits.enter_async_context(serve(app, listener))
    headers = {"Authorization": f"Bearer {OPERATOR_KEY}"}
    client = aiohttp.ClientSession(url_of(listener), headers=headers)
    return url_of(listener), await rig.exits.enter_async_context(client)
