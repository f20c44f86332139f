"""Real processes, the real model and the real audit."""

import asyncio
import os
import signal
import subprocess
import sys
import time

import openai
import psutil
import pytest

from scripts.benchmarks._stage import Stage, until
from spellproof.host.listener import LOOPBACK, bind, free_port
from spellproof.host.settings import DEFAULT_MODEL
from spellproof.validator.store import schema
from spellproof.validator.store.work import work_of_reply

pytestmark = [pytest.mark.network, pytest.mark.model, pytest.mark.timeout(600)]

VALIDATOR = [sys.executable, "-m", "spellproof.validator"]


def command(*arguments) -> subprocess.CompletedProcess:
    return subprocess.run([*VALIDATOR, *map(str, arguments)], capture_output=True, text=True)


async def test_honest_miner_passes_and_cheats_are_caught_and_another_validator_agrees(tmp_path):
    async with (
        Stage(tmp_path / "first", audit_rate=1) as stage,
        Stage(tmp_path / "second") as other,
    ):
        stage.enlist(other.member)
        honest = await stage.miner()
        # These two turn to cheating after an honest past, and so start out serving callers.
        four_bit = await stage.miner("--cheat=int4", proven=True)
        forger = await stage.miner("--cheat=false-bytes", proven=True)
        await stage.worker(scripted=False)
        gateway = await stage.gateway()
        await until(lambda: stage.standing(honest).status(time.time()) == "ready")
        await stage.await_ready(gateway, 3)

        seed = 0
        while not (stage.standing(four_bit).watch and stage.standing(forger).miss_score):
            seed += 1
            prompt = f"Story {seed}. Once upon a time"
            answer = await stage.ask(gateway, prompt=prompt, max_tokens=24, stream=seed % 2 == 0)
            parts = stage.database.read(work_of_reply, answer.id)
            assert answer.error is None
            assert answer.text == stage.spell([i for part in parts for i in part.content.token_ids])
        await until(lambda: stage.standing(four_bit).strikes)
        await until(lambda: not stage.rows(schema.audits))

        def record_of(miner):
            address = stage.addresses[miner.name]
            kinds = {row.kind for row in stage.rows(schema.events) if row.miner == address}
            return kinds, {row.miss for row in stage.rows(schema.work) if row.miner == address}

        assert record_of(honest) == ({"pass"}, {None})
        assert "misspelled" in record_of(forger)[1]
        assert stage.standing(forger).strikes == 0
        for _ in range(4):
            answer = await stage.ask(gateway, prompt="Hello", max_tokens=2)
            writers = {part.miner for part in stage.database.read(work_of_reply, answer.id)}
            assert stage.addresses[four_bit.name] not in writers

        # A validator with its own key and store shares the miners, and re-checks the strike.
        other.enlist(stage.registry.read().miners[0])
        other.prove(stage.addresses[honest.name])
        second_gateway = await other.gateway()
        await other.await_ready(second_gateway, 1)
        both = [
            each.ask(door, prompt="Hi", max_tokens=4)
            for each, door in ((stage, gateway), (other, second_gateway))
        ]
        assert [answer.error for answer in await asyncio.gather(*both)] == [None, None]

    bundle = tmp_path / "strike.json"
    exported = command("strikes", "export", four_bit.name, "--state", stage.state, "--out", bundle)
    assert exported.returncode == 0, exported.stderr
    checked = command("strikes", "check", bundle, "--state", other.state)
    assert (checked.returncode, "flags stand" in checked.stdout) == (0, True), checked
    assert not any(row.kind == "suspect" for row in other.rows(schema.events))
    bundle.write_bytes(bundle.read_bytes().replace(b'"token_ids":[', b'"token_ids":[1', 1))
    forged = command("strikes", "check", bundle, "--state", other.state)
    assert (forged.returncode, "Not authentic" in forged.stdout) == (1, True), forged


def test_local_serves_the_openai_client_and_ctrl_c_stops_every_process(tmp_path):
    port, env = free_port(), {k: v for k, v in os.environ.items() if k != "SPELLPROOF_API_KEY"}
    arguments = ["local", f"--port={port}", f"--state={tmp_path}", "--miners=2"]
    with subprocess.Popen(
        [*VALIDATOR, *arguments], stdout=subprocess.PIPE, text=True, env=env
    ) as local:
        try:
            shown = ""
            while "Ctrl-C" not in shown:
                line = local.stdout.readline()
                assert line, shown
                shown += line
            key = shown.partition("API key")[2].split()[0]
            assert f"http://{LOOPBACK}:{port}/v1" in shown
            assert "Verdict   pass" in shown
            client = openai.OpenAI(base_url=f"http://{LOOPBACK}:{port}/v1", api_key=key)
            assert [model.id for model in client.models.list()] == [DEFAULT_MODEL]
            messages = [{"role": "user", "content": "What is the capital of France?"}]
            ask = {"model": DEFAULT_MODEL, "messages": messages, "temperature": 0, "max_tokens": 8}
            plain = client.chat.completions.create(**ask).choices[0].message.content
            chunks = client.chat.completions.create(**ask, stream=True)
            assert "Paris" in plain
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == plain
            children = psutil.Process(local.pid).children(recursive=True)
            assert len(children) == 3
            local.send_signal(signal.SIGINT)
            assert local.wait(60) == 0
            assert not any(child.is_running() for child in children)
        finally:
            local.kill()
    assert not any(
        key.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()
    )


def test_taken_port_and_missing_model_are_each_one_clear_line(tmp_path):
    with bind(LOOPBACK, 0) as taken:
        taken.listen()
        port = taken.getsockname()[1]
        refused = command("local", "--state", tmp_path, "--port", port)
    missing = command("local", "--state", tmp_path, "--port", port, "--model", tmp_path / "a" / "b")
    assert (refused.returncode, missing.returncode) == (2, 2)
    assert (
        refused.stderr
        == f"error: port {port} on {LOOPBACK} is taken; stop its owner or choose another port\n"
    )
    assert missing.stderr.startswith(f"error: the model {tmp_path}/a/b is not a folder")
