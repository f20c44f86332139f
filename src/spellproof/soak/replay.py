"""Runs the job of one recorded soft miss again: the same prompt ids, settings and seed."""

import asyncio
import tempfile
from pathlib import Path

import msgspec

from spellproof.protocol.faults import SetupError
from spellproof.protocol.job import Job
from spellproof.soak import records
from spellproof.soak.client import Answer, Receipt
from spellproof.soak.live import LiveView
from spellproof.soak.records import Asked, Miss, Started
from spellproof.soak.run import staged, unless_stopped
from spellproof.soak.settings import SoakSettings
from spellproof.soak.summary import UNFINISHED
from spellproof.soak.traffic import Request

# A replay takes these from the soak. It needs no others, and sends no other traffic.
_SAME_MODEL = ("model", "release", "chat_template")
_SAME_NETWORK = (*_SAME_MODEL, "calibration", "miner_flags", "validator_flags", "stall_seconds")
_SAME_VALIDATOR = (*_SAME_MODEL, "url", "served_name")


def find_miss(folder: Path, number: int) -> tuple[Started, Miss, Job]:
    started, count = next(records.read(folder, records.RECORDS), None), 0
    for miss in records.read(folder, records.MISSES):
        count += 1
        if isinstance(started, Started) and isinstance(miss, Miss) and miss.number == number:
            if miss.job is None:
                raise SetupError(f"the validator had deleted the request of miss {number}")
            return started, miss, miss.job
    raise SetupError(f"{folder} has no miss {number}; it recorded {count}")


def settings_for(started: Started, miss: Miss) -> SoakSettings:
    """The same validator, or a network with one miner like the one that missed."""
    recorded = started.settings
    if "url" in recorded:
        return SoakSettings.load(**{name: recorded.get(name) for name in _SAME_VALIDATOR})
    same = {name: recorded[name] for name in _SAME_NETWORK if name in recorded}
    cheat = started.miners.get(miss.miner) if miss.cause == "cheat" else None
    # A cheat gets callers only by passing probation honestly.
    miners = {"honest": 0, "cheats": f"{cheat}@0"} if cheat else {"honest": 1, "cheats": "none"}
    return SoakSettings.model_validate(same | miners | {"faults": "none"})


def request_for(folder: Path, miss: Miss, job: Job) -> Request:
    """The soak's own request if it was one, or else the job as a completion. A job that another
    miner had begun starts from its first token, from which its seed leads the same way."""
    asked = (each for each in records.read(folder, records.RECORDS) if isinstance(each, Asked))
    if body := next(
        (each.request for each in asked if miss.reply and each.reply == miss.reply), None
    ):
        return Request(body | {"n": 1, "seed": job.sampling.seed})
    if job.sampling.grammar:
        raise SetupError(f"miss {miss.number} has a grammar, and its caller's request is not known")
    sampling = msgspec.json.decode(msgspec.json.encode(job.sampling))
    options = {"stream": True, "stream_options": {"include_usage": True}}
    return Request({"prompt": job.prompt_ids} | sampling | options)


async def replay(
    folder: Path, number: int, times: int, view: LiveView, stopping: asyncio.Event
) -> int:
    """The exit status: 1 if a miner missed again or the text was wrong, and 0 if not."""
    started, miss, job = find_miss(folder, number)
    settings, request = settings_for(started, miss), request_for(folder, miss, job)
    view.say(f"Miss {number}: {miss.miner}, {miss.reason}: {miss.detail}")
    if miss.fault:
        view.say(f"It followed the fault {miss.fault}, which is not injected again.")
    missed: list[str] = []
    with tempfile.TemporaryDirectory(prefix="spellproof-replay-") as scratch:
        async with staged(settings, Path(scratch), view) as soak:
            tally = soak.journal.tally
            if tally.started.release != started.release:
                view.say(f"The release was {started.release[:12]}, and is now another.", "yellow")

            async def ask_again() -> None:
                if not await soak.become_healthy():
                    raise SetupError("the network did not become healthy")
                await asyncio.gather(*map(soak.turn, soak.miners))
                for attempt in range(1, times + 1):
                    answer, receipt = await soak.load.ask(attempt, "replay", request)
                    if not (receipt and receipt.parts):
                        raise SetupError(f"no miner got the job: {answer.message}")
                    view.say(f"Try {attempt}: {_outcome(miss, job, answer, receipt)}")
                    missed.extend(part.miss for part in receipt.parts if part.miss)
                    if missed:
                        return

            if not await unless_stopped(ask_again, stopping):
                return UNFINISHED
    if miss.reason in missed:
        view.say(f"Reproduced: {miss.reason}.", "bold red")
    else:
        view.say(f"Not reproduced{f', but it missed as {missed[0]}' if missed else ''}.", "bold")
    return int(bool(missed or tally.mismatches))


def _outcome(miss: Miss, job: Job, answer: Answer, receipt: Receipt) -> str:
    parts = []
    for part in receipt.parts:
        count = f"{len(part.transcript.token_ids)} tokens" if part.transcript else "its part"
        missed = f" and missed ({part.miss})" if part.miss else ""
        parts.append(f"miner {part.miner[:8]} wrote {count}{missed}")
    if answer.error:
        parts.append(f"the caller got {answer.error}")
    if (last := receipt.parts[-1].transcript) and miss.around and miss.around.before:
        recorded = [token.id for token in miss.around.before]
        end = len(job.resumed_ids) + miss.around.position
        same = (last.resumed_ids + last.token_ids)[end - len(recorded) : end] == recorded
        parts.append(f"the tokens before the fault {'are the same' if same else 'differ'}")
    return "; ".join(parts) + "."
