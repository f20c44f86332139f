import asyncio
import threading

import pytest

from spellproof.validator.api.pool import Pool


@pytest.fixture
def pool():
    pool = Pool(4, "test")
    yield pool
    pool.close()


async def test_calls_of_one_turn_share_one_thread_off_the_loop(pool):
    threads = await asyncio.gather(*(pool.together(threading.get_ident) for _ in range(50)))
    assert len({*threads} - {threading.get_ident()}) == len({*threads}) == 1


async def test_an_error_or_a_cancel_touches_no_other_call(pool):
    calls = [pool.together(each) for each in (lambda: 1, lambda: 1 / 0, lambda: 3, lambda: 4)]
    calls[2].cancel()
    first, error, _, last = await asyncio.gather(*calls, return_exceptions=True)
    assert (first, type(error), last) == (1, ZeroDivisionError, 4)


async def test_a_panic_in_a_library_touches_no_other_call(pool):
    class Panic(BaseException): ...

    def panic():
        raise Panic

    failing, next_one = pool.together(panic), pool.together(lambda: 2)
    assert await next_one == 2
    assert isinstance(failing.exception(), Panic)


async def test_a_slow_batch_holds_up_no_later_one(pool):
    release = threading.Event()
    slow = pool.together(release.wait)
    await asyncio.sleep(0)
    assert await pool.together(lambda: "next") == "next"
    release.set()
    assert await slow
