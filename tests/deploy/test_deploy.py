"""The files in deploy/, as shipped. Only ports and paths are changed."""

import asyncio
import contextlib
import os
import shutil
import ssl
import subprocess
import sys
from pathlib import Path

import aiohttp
import pytest

from spellproof.host.listener import LOOPBACK, bind, free_port
from spellproof.soak.scripted import ScriptedEngine
from spellproof.validator.api.limits import MAX_BODY_BYTES
from spellproof.validator.settings import ValidatorSettings
from tests.validator.rig import events, rig, scripted, until

DEPLOY = Path(__file__).parents[2] / "deploy"
ORIGIN = "https://app.example.com"
MAIN = """
daemon off; master_process off; pid nginx.pid; events {}
http {
    access_log off; gzip on; gzip_types *;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path other; uwsgi_temp_path other; scgi_temp_path other;
    include site.conf;
}
"""

pytestmark = pytest.mark.network


def adapted(name: str, changes: dict[str, object]) -> str:
    text = (DEPLOY / name).read_text()
    for shipped, ours in changes.items():
        assert shipped in text
        text = text.replace(shipped, str(ours))
    return text


@pytest.fixture
def nginx(tmp_path):
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("nginx is not installed")
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    request += f" -addext subjectAltName=IP:{LOOPBACK} -keyout privkey.pem -out fullchain.pem"
    subprocess.run(request.split(), cwd=tmp_path, check=True, capture_output=True)

    @contextlib.asynccontextmanager
    async def in_front_of(net, *others: str):
        """The rig's client then goes through nginx, and checks its certificate."""
        port, gateways = free_port(), [*others, net.url.removeprefix("http://")]
        changes = {
            "listen 443": f"listen {LOOPBACK}:{port}",
            "server 127.0.0.1:8000;": " ".join(f"server {each};" for each in gateways),
            "/etc/spellproof/tls": tmp_path,
        }
        (tmp_path / "site.conf").write_text(adapted("nginx.conf", changes))
        (tmp_path / "main.conf").write_text(MAIN)
        arguments = ["-p", tmp_path, "-c", "main.conf", "-e", "stderr"]
        server = await asyncio.create_subprocess_exec(program, *arguments)
        tls = ssl.create_default_context(cafile=tmp_path / "fullchain.pem")
        try:
            await until((tmp_path / "nginx.pid").exists, 10)  # written once it listens
            connector = aiohttp.TCPConnector(ssl=tls)
            url = f"https://{LOOPBACK}:{port}"
            async with aiohttp.ClientSession(url, connector=connector) as net.client:
                yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                server.kill()
            await server.wait()

    return in_front_of


class LockStep(ScriptedEngine):
    """Writes a token only when the last one has reached the caller, so any buffer deadlocks."""

    async def generate(self, job):
        async with contextlib.aclosing(super().generate(job)) as tokens:
            async for token in tokens:
                yield token
                await self.arrived.acquire()


async def test_each_token_passes_https_at_once_and_hanging_up_stops_the_miner(tmp_path, nginx):
    engine, words = scripted("one two three four five six", kind=LockStep), []
    engine.arrived = asyncio.Semaphore(0)
    async with rig(tmp_path / "state", engine) as net, nginx(net):
        async with asyncio.timeout(10), net.post(stream=True) as response:
            async for chunk in events(response):
                words.append(chunk["choices"][0]["text"])
                if len(words) == 4:
                    break
                engine.arrived.release()
            assert engine.running == 1
            response.close()
        assert words == ["one", " two", " three", " four"]
        await until(lambda: not engine.running, 10)


async def test_proxy_passes_the_api_with_its_limits_and_origins_and_nothing_else(tmp_path, nginx):
    async with rig(tmp_path / "state", scripted("Hi"), cors_origins=ORIGIN) as net:
        with bind(LOOPBACK, 0) as stopped:  # a gateway that is down, and is tried first
            async with nginx(net, f"{LOOPBACK}:{stopped.getsockname()[1]}"):
                assert await net.text(user="x" * 2**21) == "Hi"
                assert len(net.rows("usage")) == 1
                too_long = await net.ask(user="x" * MAX_BODY_BYTES)
                assert (too_long["status"], "error" in too_long) == (413, True)
                assert (await net.client.get("/health")).status == 200
                for path in ("/", "/metrics", "/status", "/feed"):
                    assert (await net.client.get(path)).status == 404
                for origin, allowed in ((ORIGIN, [ORIGIN]), ("https://other.example.com", [])):
                    answer = await net.client.options("/v1/completions", headers={"Origin": origin})
                    assert answer.headers.getall("Access-Control-Allow-Origin", []) == allowed


def test_shipped_settings_keep_both_ports_on_loopback():
    settings = ValidatorSettings.load(DEPLOY / "validator.toml")
    assert settings.host == settings.operator_host == LOOPBACK
    proxy = (DEPLOY / "nginx.conf").read_text()
    assert f":{settings.port};" in proxy
    assert str(settings.operator_port) not in proxy


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_units(tmp_path):
    programs = {"/opt/spellproof/.venv/bin": Path(sys.executable).parent}
    for unit in DEPLOY.glob("spellproof-*"):
        changes = programs if unit.suffix == ".service" else {}
        (tmp_path / unit.name).write_text(adapted(unit.name, changes))
    command = ["systemd-analyze", "verify", *tmp_path.iterdir()]
    verdict = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "spellproof" not in verdict.stderr
