"""The event loop, its threads and its time limits. Worker processes are tested through rewards."""

import asyncio
import signal
import sys
import threading
import time
from functools import partial

import pytest

from flatgrpo import workers
from flatgrpo.errors import UserError


def on_main_thread():
    return threading.current_thread() is threading.main_thread()


def test_plain_functions_get_the_main_thread_and_async_ones_too():
    async def where():
        return on_main_thread(), asyncio.get_running_loop()

    async def both():
        return await workers.call(lambda: asyncio.run(where())), await workers.call(where)

    plain, waited = workers.run(both())
    assert plain[0] and waited == (True, workers.event_loop())


def test_a_plain_call_on_the_main_thread_does_not_use_up_the_time_of_an_async_one():
    async def nap():
        for _ in range(3):
            await asyncio.sleep(0.01)
        return "in time"

    async def both():
        return await asyncio.gather(workers.call(nap, timeout=0.4), workers.call(partial(time.sleep, 0.6)))

    assert workers.run(both()) == ["in time", None]


def test_instances_share_a_bounded_pool_keep_their_thread_and_do_not_pay_for_the_wait():
    def slow():
        time.sleep(0.02)
        return threading.current_thread()

    async def episode(thread):
        return {await workers.call(slow, thread, timeout=0.4) for _ in range(2)}

    async def play():
        pool = workers.thread_pool(2)
        return await asyncio.gather(*(episode(next(pool)) for _ in range(50)))

    used = workers.run(play())
    threads = set().union(*used)
    assert all(len(own) == 1 for own in used) and len(threads) == 2
    for thread in threads:
        thread.join(20)
        assert not thread.is_alive()


def test_a_late_call_is_abandoned_and_a_new_thread_takes_over():
    thread, release = next(workers.thread_pool()), threading.Event()
    with pytest.raises(workers.Overdue, match=r"no answer in 0\.05 s"):
        workers.run(workers.call(release.wait, thread, timeout=0.05))
    workers.run(workers.call(release.set, thread, timeout=20))


def test_a_call_that_ended_in_time_is_not_late_because_the_loop_was_busy():
    async def busy():
        time.sleep(0.3)

    async def both():
        return await asyncio.gather(workers.call(int, next(workers.thread_pool()), timeout=0.1), busy())

    assert workers.run(both()) == [0, None]


async def deaf():
    try:
        await asyncio.sleep(100)
    except asyncio.CancelledError:
        await asyncio.sleep(0.2)


async def blocks_in_a_task():
    async def block():
        time.sleep(100)

    await asyncio.gather(block())


@pytest.mark.parametrize("function", [partial(time.sleep, 100), lambda: time.sleep(100), deaf, blocks_in_a_task])
def test_a_late_call_on_the_main_thread_is_ended(function):
    with pytest.raises(workers.Overdue):
        workers.run(workers.call(function, timeout=0.05))


def test_an_async_call_that_blocks_the_loop_is_named(capsys):
    async def block():
        time.sleep(0.2)

    with pytest.raises(workers.Overdue):
        workers.run(workers.call(block, timeout=0.05, what="The tool was late."))
    assert "The tool was late. It blocks the event loop" in capsys.readouterr().out


async def exits():
    sys.exit(3)


async def cancels_itself():
    raise asyncio.CancelledError


@pytest.mark.parametrize("function", [sys.exit, exits, cancels_itself, partial(next, iter([]))])
def test_whatever_ends_a_function_is_an_exception(function):
    with pytest.raises(RuntimeError):
        workers.run(workers.call(function))


@pytest.mark.parametrize("is_async", [False, True])
def test_ctrl_c_lets_the_coroutine_clean_up(is_async):
    closed = []

    def press():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    async def press_and_wait():
        press()
        await asyncio.sleep(100)

    async def play():
        try:
            await asyncio.gather(workers.call(press_and_wait if is_async else press), asyncio.sleep(100))
        finally:
            await workers.call(partial(closed.append, True))

    with pytest.raises(KeyboardInterrupt):
        workers.run(play())
    assert closed


def test_the_pause_doubles_and_a_users_error_is_not_tried_again(capsys):
    async def attempt(error, number):
        if number < 3:
            raise error
        return number

    assert workers.run(workers.retry(partial(attempt, OSError("down")), 2, 0.01)) == 3
    assert capsys.readouterr().out == "down; retry 1 of 2 in 0.01 s.\ndown; retry 2 of 2 in 0.02 s.\n"
    with pytest.raises(UserError):
        workers.run(workers.retry(partial(attempt, UserError("wrong")), 2, 0))


def test_ctrl_c_just_as_a_call_ends_leaves_the_loop_free_for_cleaning_up():
    def interrupt_soon():
        def profile(frame, event, _):
            if (frame.f_code.co_name, event) == ("set_result", "return"):
                raise KeyboardInterrupt  # which also ends the profiling

        sys.setprofile(profile)

    async def play():
        await workers.call(interrupt_soon)
        await asyncio.sleep(60)

    with pytest.raises(KeyboardInterrupt):
        workers.run(play())
    assert workers.run(workers.call(int)) == 0
