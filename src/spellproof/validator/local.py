"""A whole network on one machine: a validator, and miners as its children."""

import asyncio
import json
import os
import shlex
import time

import aiohttp
from rich.console import Console
from rich.text import Text

from spellproof.host.children import Child
from spellproof.host.files import load_identity, private_folder
from spellproof.host.listener import LOOPBACK, free_port
from spellproof.host.logs import printable, start_logging
from spellproof.host.program import in_background, run_daemon
from spellproof.host.registry import FileRegistry, Member, Members, MinerEntry
from spellproof.protocol.faults import SetupError
from spellproof.validator.daemon import Validator, url_of
from spellproof.validator.gateway.desk import Desk
from spellproof.validator.policy.standing import PROBATION_TOKENS
from spellproof.validator.settings import LocalSettings
from spellproof.validator.store import keys
from spellproof.validator.store.log import read_standings

SAMPLE_QUESTION = "In one sentence, why is the sky blue?"


def run_local(settings: LocalSettings) -> None:
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    # The audit takes a share too: torch crawls when its threads outnumber the cores.
    threads = max(1, (os.cpu_count() or 1) // (settings.miners + 1))
    own = settings.for_validator(threads)
    private_folder(own.state)
    own.registry_file.touch()
    validator = Validator.prepare(own)
    logs = private_folder(settings.state / "logs")
    start_logging("validator", settings.log_format, logs / "gateway.log")
    secret = _api_key(validator, settings)
    children = [*_miners(validator, settings, threads), *validator.audit_workers(logs)]

    async def introduce(desk: Desk) -> None:
        await _await_ready(console, validator, desk, children)
        shown = "$SPELLPROOF_API_KEY" if settings.api_key else secret
        _print_how_to_call(console, validator, shown, new=not settings.api_key)
        await _print_sample(console, validator, secret)
        if page := validator.operator_listener:
            where = f"{url_of(page)}, with the key in {validator.operator_key_file}"
            console.print(f"\nThe operator's page is at {where}.")
        console.print(f"Logs are in {logs}. Ctrl-C stops everything.")

    async def serve(stopping: asyncio.Event) -> None:
        running = [child.keep_running() for child in children]
        async with in_background(*running), validator.gateway() as desk:
            async with in_background(introduce(desk)):
                await stopping.wait()
            console.print("Stopping. Open replies may finish; a second Ctrl-C stops at once.")
            await desk.drain()

    miners = "1 miner" if settings.miners == 1 else f"{settings.miners} miners"
    console.print(f"Starting {miners} and an audit of {validator.offerings[0].model.name}.")
    run_daemon(serve)


def _api_key(validator: Validator, settings: LocalSettings) -> str:
    """Only hashes are stored, so each start without a given key adds one. Old keys still work."""
    secret = settings.api_key.get_secret_value() if settings.api_key else keys.new_secret()
    known = validator.database.read(keys.find_key, secret)
    if known is None:
        validator.database.write(keys.add_key, "local", secret, keys.Limits(), time.time())
    elif known.revoked_at is not None:
        raise SetupError("the key in SPELLPROOF_API_KEY was revoked; choose another")
    return secret


def _miners(validator: Validator, settings: LocalSettings, threads: int) -> list[Child]:
    """One registry file names both sides."""
    registry = FileRegistry(validator.settings.registry_file)
    entries, children = [], []
    for name in (f"miner-{n + 1}" for n in range(settings.miners)):
        state, port = settings.state / name, free_port()
        fields = {"name": name, "address": load_identity(state).address}
        entries.append(MinerEntry.model_validate(fields | {"url": f"wss://{LOOPBACK}:{port}"}))
        flags = {"state": state, "port": port, "threads": threads, "registry": registry.path}
        flags |= {"release": validator.offerings[0].settings.release, "drain-seconds": 0}
        flags |= {"model": settings.model} if settings.model else {}
        arguments = ["run", *(f"--{flag}={value}" for flag, value in flags.items())]
        children.append(
            Child(name, "miner", arguments, {}, settings.state / "logs" / f"{name}.log")
        )
    us = Member(name="local", address=validator.identity.address)
    registry.write(Members(validators=(us,), miners=tuple(entries)))
    return children


async def _await_ready(
    console: Console, validator: Validator, desk: Desk, children: list[Child]
) -> None:
    with console.status("") as status:
        while not desk.ready_miners:
            standings = await asyncio.to_thread(validator.database.read, read_standings)
            if standings:
                passed = PROBATION_TOKENS - min(each.owed_tokens for each in standings.values())
                news = f"Probation: {passed} of {PROBATION_TOKENS} audited tokens have passed."
            else:
                news = f"Loading the model. {children[-1].last_line().partition(': ')[2]}"
            status.update(Text(printable(news), no_wrap=True))
            await asyncio.sleep(0.25)


def _sample(validator: Validator) -> tuple[str, dict[str, object]]:
    model = validator.offerings[0].model
    if not model.prompter.has_template:
        return "completions", {"model": model.name, "prompt": "The sky is blue", "max_tokens": 40}
    messages = [{"role": "user", "content": SAMPLE_QUESTION}]
    return "chat/completions", {"model": model.name, "messages": messages, "max_tokens": 80}


def _print_how_to_call(console: Console, validator: Validator, key: str, *, new: bool) -> None:
    path, body = _sample(validator)
    console.print("\nSpellproof is ready.", style="bold")
    console.print(f"  Base URL  {validator.url}/v1")
    console.print(f"  API key   {key}" + ("  (shown only now)" if new else ""))
    console.print(f"  Model     {validator.offerings[0].model.name}\n")
    console.print(
        f'curl {validator.url}/v1/{path} -H "Authorization: Bearer {key}" '
        f'-H "Content-Type: application/json" -d {shlex.quote(json.dumps(body))}\n'
    )


async def _print_sample(console: Console, validator: Validator, secret: str) -> None:
    """Through the same door as any caller, and audited before it is delivered."""
    path, body = _sample(validator)
    headers = {"Authorization": f"Bearer {secret}"}
    patient = aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(validator.url, headers=headers, timeout=patient) as client:
        request = body | {"temperature": 0, "audit_first": True}
        reply = await (await client.post(f"/v1/{path}", json=request)).json()
        if "error" in reply:
            console.print(f"The sample request failed: {printable(reply['error']['message'])}")
            return
        receipt = await (await client.get(f"/v1/receipts/{reply['id']}")).json()
    choice, part = reply["choices"][0], receipt["parts"][-1]
    text = choice["message"]["content"] if "message" in choice else choice["text"]
    ratio = (
        "" if part["ratio"] is None else f", {part['ratio']:.2f} noise floors from the reference"
    )
    console.print(f"  Prompt    {body.get('prompt', SAMPLE_QUESTION)}")
    console.print(f"  Reply     {printable(text.strip())}")
    console.print(f"  Verdict   {part['verdict']}{ratio}, signed by miner {part['miner'][:8]}")
