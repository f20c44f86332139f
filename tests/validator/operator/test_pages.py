import time

import pytest
from msgspec.structs import replace

from spellproof.audit.verdict import Check, Finding
from spellproof.protocol.faults import MissReason
from spellproof.validator.operator.dossier import read_dossier
from spellproof.validator.policy.standing import Judged, Lifted, Missed
from spellproof.validator.store import log
from spellproof.validator.store.members import add_release
from tests.validator.operator.browser import (
    HOSTILE,
    HOSTILE_SHOWN,
    fits_a_phone,
    is_inert,
    open_page,
)
from tests.validator.operator.side import OPERATOR_KEY, Misspeller, operator_side
from tests.validator.rig import model, rig, scripted, suspect, until


class Accuser:
    """Finds the second token forced, where the model draws ` pear`."""

    def audit(self, transcript, *, probe):
        [pear] = model().prompter.text(" pear")
        forced = Finding(check=Check.SAMPLER, message="forced", positions=(1,), expected=pear)
        return replace(suspect(transcript.receipt.job), findings=(forced,))

    def screen(self, transcripts):
        return [None] * len(transcripts)


@pytest.mark.browser
async def test_an_operator_sees_standing_pay_and_a_strikes_marked_tokens_as_plain_text(tmp_path):
    async with rig(tmp_path, scripted(f"A plum {HOSTILE}"), audit_rate=1) as r:
        url, _ = await operator_side(r)
        cheat = r.miners[0]
        r.auditor.audit = Accuser().audit
        for _ in range(4):
            await r.text(prompt=HOSTILE, max_tokens=60)
        await r.audit_until(lambda: r.status(cheat) == "quarantined")

        engine = scripted("One two three four five", Misspeller)
        engine.forgery = b"<b>x</b>\xff"
        flaky = await r.add_miner(engine)
        await until(lambda: len(r.rows("miners")) == 2 and r.desk.ready_miners == 1)
        await r.text(max_tokens=3)
        async with r.post(stream=True):
            await until(r.misses)
        excuse = Missed(at=time.time(), reason=MissReason.ENGINE_FAILED, detail=HOSTILE)
        r.database.write(log.append, flaky.identity.address, model().release.id, excuse)

        async with open_page(url, OPERATOR_KEY) as page:
            await page.goto(url)
            struck, missing = await page.locator("tr:has(td)").all_inner_texts()
            assert "quarantined 1 strike" in struck
            assert struck.split()[-1] == "0.000000"
            assert "1 engine_failed" in missing
            assert float(missing.split()[-1]) > 0
            assert await fits_a_phone(page)

            await page.click("text=miner-0")
            assert OPERATOR_KEY not in page.url
            assert await page.locator(".reply mark").all_text_contents() == [" plum"] * 4
            assert await page.locator(".token.good").first.text_content() == " pear"
            assert await page.locator(".reply").first.inner_text() == (
                f"A plum {HOSTILE_SHOWN}<|im_end|>"
            )
            assert await page.locator("details .text").first.text_content() == HOSTILE_SHOWN
            assert await is_inert(page)
            assert await fits_a_phone(page)

            await page.click("text=Network")
            await page.click("text=miner-1")
            assert HOSTILE_SHOWN in await page.inner_text(".miss:has-text('engine_failed')")
            assert "<b>x</b>\\xff" in await page.locator(".miss .token.bad").first.inner_text()
            assert await is_inert(page)


async def test_each_strike_has_only_its_own_flags(tmp_path):
    async with rig(tmp_path, start=False) as r:
        release, miner = model().release, "ab" * 32
        r.database.write(add_release, release, "m")

        def flag(at: float, started_at: float) -> None:
            event = Judged(at=at, started_at=started_at, verdict=suspect(str(at)), probe=True)
            r.database.write(log.append, miner, release.id, event)

        for at in (1, 2, 3, 4):
            flag(at, at)
        flag(5, started_at=3.5)  # judged after the strike, of which it is a part
        r.database.write(log.append, miner, release.id, Lifted(at=6))
        for at in (7, 8, 9, 10):
            flag(at, at)
        dossier = r.database.read(read_dossier, {}, release.id, miner, 11)
    shown = [(strike.at, [each.event.at for each in strike.flags]) for strike in dossier.strikes]
    assert shown == [(10, [10, 9, 8, 7]), (4, [4, 3, 2, 1])]
