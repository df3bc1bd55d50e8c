"""A team runs every task once, however few threads its framework really gives it."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import CFUNCTYPE, c_int64, c_void_p

import pytest

from gemmc.runtime.native import native_symbols

Task, Leader = CFUNCTYPE(None, c_void_p, c_int64), CFUNCTYPE(None, c_void_p)
ParallelFor = CFUNCTYPE(None, Task, c_void_p, c_int64)


def run_with_team(size, threads, lead):
    """`lead` is given the team's parallel-for."""

    def by_framework(task, closure, count):
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(task, [closure] * count, range(count)))

    run = CFUNCTYPE(None, Leader, c_void_p, c_int64, ParallelFor)(native_symbols()["gemmc_run_with_team"])
    parallel_for = ParallelFor(native_symbols()["gemmc_team_parallel_for"])
    leader = Leader(lambda _: lead(lambda task, count: parallel_for(Task(lambda _, at: task(at)), None, count)))
    run(leader, ctypes.c_void_p(), size, ParallelFor(by_framework))


@pytest.mark.parametrize("threads", [1, 2, 4])
def test_each_task_runs_once(threads):
    ran, counts = [], [1, 4, 2, 6] * 20

    def lead(parallel_for):
        for turn, count in enumerate(counts):
            parallel_for(lambda at, turn=turn: ran.append((turn, at)), count)

    run_with_team(4, threads, lead)
    assert sorted(ran) == [(turn, at) for turn, count in enumerate(counts) for at in range(count)]
    assert [turn for turn, _ in ran] == sorted(turn for turn, _ in ran)


def test_the_members_of_two_teams_all_work_at_once():
    meeting = threading.Barrier(6, timeout=30)
    with ThreadPoolExecutor(2) as pool:
        list(
            pool.map(
                lambda _: run_with_team(3, 3, lambda parallel_for: parallel_for(lambda _: meeting.wait(), 3)), "ab"
            )
        )
    assert not meeting.broken
