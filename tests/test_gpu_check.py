"""benchmarks/gpu_check.py on a CPU: its checks pass, and it notices what they are there to notice."""

import forks

SCRIPT = "benchmarks/gpu_check.py"
NEED_A_GPU = {"graphs_in_place", "speed_in_place", "speed_vllm", "trainer_varlen", "handover", "handover_fsdp"}
NEED_A_GPU |= {"sharded_start", "top_k_kernels", "top_p_kernels"} | {f"trainer_flash{version}" for version in (2, 3, 4)}
NEED_A_GPU |= {f"{kind}_{side}" for kind in ("nf4", "int8") for side in ("sampler", "trainer")}
NEED_A_GPU |= {"turn_sampler", "turn_trainer", "out_of_memory", "speed_memory_turns", "speed_memory_at_once"}


def run(script, *arguments):
    """The exit status, and each check's result and what it saw."""
    result = forks.finish([forks.start(script, "--device", "cpu", *arguments)], check=False)
    rows = [line[2:-2].split(" | ") for line in result.stdout.splitlines() if line.startswith("| ")][1:]
    assert rows, result.stdout
    return result.returncode, {row[0]: (row[1], row[-1]) for row in rows}


def run_with_fault(tmp_path, fault, *arguments):
    script = tmp_path / "faulty.py"
    script.write_text(f"import runpy\n{fault}\nrunpy.run_path({SCRIPT!r}, run_name='__main__')\n")
    return run(script, *arguments)


def test_every_check_that_a_cpu_can_run_passes():
    status, table = run(SCRIPT)
    others = {name: row for name, row in table.items() if row[0] != "passed"}
    assert {name: row[0] for name, row in others.items()} == dict.fromkeys(NEED_A_GPU, "skipped"), others
    assert status == 0 and {"run", "graphs_gathered", "trainer_sdpa", "nccl", "fsdp", "speed_eager"} <= set(table)


def test_wrong_results_fail(tmp_path):
    fault = """
from flatgrpo.engine import attention as readers
from flatgrpo.trainer import attention as context
keep, gathered = context.keep, readers.gathered
context.keep = lambda piece, own, requires_grad: keep(piece, own, False)
readers.gathered = lambda pool, plan: gathered(pool, plan._replace(evicted_to=plan.positions // 2))
"""
    status, table = run_with_fault(tmp_path, fault, "--only", "eager", "trainer_sdpa")
    assert status == 1 and [result for result, _ in table.values()] == ["failed", "failed"]
    assert table["eager"][1].startswith("KL is") and table["trainer_sdpa"][1].startswith("gradient error is")


def test_a_fall_back_and_a_crash_each_fail_and_the_rest_goes_on(tmp_path):
    fault = """
import os
from flatgrpo.engine import cuda_graphs as replay
from flatgrpo.trainer import distributed as ranks
replay.KL_LIMIT = dict.fromkeys(replay.KL_LIMIT, -1)
replay.compiled = lambda _, *arguments: replay.passes.decode(*arguments, replay.readers.gathered)  # saves compiling
ranks.add_up = lambda _: os._exit(7)
"""
    status, table = run_with_fault(tmp_path, fault, "--only", "graphs_gathered", "nccl", "speed_eager")
    assert status == 1 and [result for result, _ in table.values()] == ["failed", "failed", "passed"]
    assert "no graph with gathered pages" in table["graphs_gathered"][1] and "died with status 7" in table["nccl"][1]


def test_a_check_that_hangs_is_ended(tmp_path):
    fault = "import time\nfrom flatgrpo.engine import sampling\nsampling.sample = lambda *_: time.sleep(600)"
    assert run_with_fault(tmp_path, fault, "--limit", 0.5, "--only", "eager") == (
        1,
        {"eager": ("failed", "out of time")},
    )


def test_checks_that_the_budget_leaves_out_do_not_pass():
    status, table = run(SCRIPT, "--budget", 0, "--only", "eager*")
    assert status == 1 and table == dict.fromkeys(
        ["eager", "eager_lag"], ("failed", "not started: the budget was spent")
    )
