"""Short runs of `scripts/bench crashes`."""

import pytest

from scripts.benchmarks.crashes.miners import kill_miners
from scripts.benchmarks.crashes.validators import kill_validators

pytestmark = pytest.mark.network


async def test_no_caller_notices_miners_being_killed(tmp_path):
    result = await kill_miners(tmp_path / "v", 4, real=False)
    assert result.sound, result


async def test_killing_the_gateway_and_the_worker_loses_nothing(tmp_path):
    result = await kill_validators(tmp_path / "v", 2, None)
    assert result.sound, result


async def test_two_gateways_and_two_workers_survive_kills_and_a_database_crash(tmp_path, postgres):
    result = await kill_validators(tmp_path / "v", 4, postgres)
    assert (result.sound, result.database_restarts) == (True, 1), result
