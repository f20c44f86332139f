"""An agent's traffic, against a miner that writes whatever a grammar allows."""

import pytest

from tests.soak.test_run import bench
from tests.validator import rig
from tests.validator.api.dialects import HERMES_FILE, TEMPLATES, under


@pytest.fixture(autouse=True)
def hermes(monkeypatch):
    model = under(rig.model(), TEMPLATES["hermes"])
    monkeypatch.setattr(rig, "model", lambda: model)


async def test_an_honest_network_passes_on_tools_reasoning_and_json(tmp_path):
    kinds = ("tools", "reasoning", "json")
    async with bench(tmp_path, rig.scripted()) as b:
        summary = await b.soak(
            *(f'"kind":"{kind}"' for kind in kinds),
            traffic=",".join(kinds),
            chat_template=HERMES_FILE,
        )
    assert summary.failures == []
    assert summary.traffic.keys() == set(kinds)
    assert summary.checked >= summary.endings["answered"] >= len(kinds)
