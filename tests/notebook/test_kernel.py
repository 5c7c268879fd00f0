"""examples/train.ipynb in a real kernel, with real processes beneath it."""

import contextlib
import json
import os
import signal
import threading
from pathlib import Path

import nbformat
import psutil
import pyarrow.parquet as pq
import pytest
from nbclient import NotebookClient
from pytest import approx
from test_wheel import site  # noqa: F401 (a fixture)

from flatgrpo.files import numbered
from flatgrpo.notebook import settings_from, write_config
from flatgrpo.runs import history

import forks
import tiny

MORE = """
letters = {"a", "e", "i", "o", "u"}
async def vowels(solution_str, **_):
    return sum(letter in letters for letter in solution_str)
def names_it(completions, names_it=names_it, **columns):
    print("from a reward")
    return names_it(completions, columns["answer"])
config |= {"infer.prompts_per_step": 2, "eval.path": rows[:2]}
"""
MIXED = "rewards=[(lambda completions: [len(c) for c in completions], 0.5), vowels, names_it]"


@pytest.fixture
def cells(model_folder, tmp_path, monkeypatch):
    """The example's, with a tiny model in place of distilgpt2, and more kinds of reward."""
    for name in ("TMPDIR", "IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        (tmp_path / name).mkdir()
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    example = nbformat.read(tiny.ROOT / "examples" / "train.ipynb", 4)
    imports, definitions, last = (cell.source for cell in example.cells if cell.cell_type == "code")
    assert len([line for line in f"{definitions}\n{last}".splitlines() if line]) <= 10
    definitions = definitions.replace("distilbert/distilgpt2", model_folder()) + MORE
    return imports, definitions, last.replace("rewards=[names_it]", MIXED)


@contextlib.contextmanager
def kernel(folder, imports, definitions):
    """A function that runs a cell and returns its outputs, and the kernel's process."""
    client = NotebookClient(nbformat.v4.new_notebook(), allow_errors=True, timeout=240)

    def execute(source):
        client.nb.cells.append(cell := nbformat.v4.new_code_cell(source))
        return client.execute_cell(cell, len(client.nb.cells) - 1).outputs

    with client.setup_kernel(cwd=str(tiny.ROOT / "examples")):
        assert not execute(f"{imports}\nimport os; os.chdir({str(folder)!r})") and not execute(definitions)
        yield execute, psutil.Process(client.km.provisioner.pid)


def printed(outputs):
    return "".join(output.get("text", "") for output in outputs)


def leftovers(tmp_path):
    """Processes that a call has started, wherever they have gone, and its private folder."""
    environments = (process.info["environ"] or {} for process in psutil.process_iter(["environ"]))
    marked = [found for found in environments if found.get("FLATGRPO_NOTEBOOK", "").startswith(str(tmp_path))]
    return [*marked, *tmp_path.glob("TMPDIR/flatgrpo-notebook-*")]


def when(condition, action, *arguments):
    threading.Thread(target=lambda: (tiny.until(condition, 240, 0.1), action(*arguments)), daemon=True).start()


def test_the_example_resumes_stops_at_an_interrupt_and_ends_in_a_new_kernel(cells, request, tmp_path, monkeypatch):
    """Only one stretch of the run has a launcher, which costs many seconds of imports. That one is the wheel's."""
    (imports, definitions, last), out = cells, tmp_path / "outputs" / "notebook"

    def without_launcher(steps):
        def run(config, rewards, dataset, **overrides):
            (folder := tmp_path / f"private-{steps}").mkdir()
            words = write_config(settings_from(config, rewards, dataset, None, overrides | {"steps": steps}), folder)
            options = dict(cwd=tmp_path, FLATGRPO_NOTEBOOK=folder)
            forks.finish([forks.start(script, *words, **options) for script in ("train.py", "infer.py")])

        (cell := tmp_path / "cell.txt").write_text(f"{definitions}\n{last.splitlines()[0]}")
        exec(compile(cell.read_text(), cell, "exec"), {"__name__": "__main__", "run": run})

    without_launcher(2)
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(request.getfixturevalue("site")), prepend=os.pathsep)
        with kernel(tmp_path, "from flatgrpo.run import run", definitions) as (execute, process):
            # Jupyter signals the kernel's whole group.
            when(lambda: (out / "metrics.jsonl").read_text().count("\n") > 2, os.killpg, process.pid, signal.SIGINT)
            outputs = execute(last.replace("steps=20", "steps=100000"))
            assert outputs[-1].ename == "KeyboardInterrupt" and not leftovers(tmp_path)
            assert "resuming after step 2" in printed(outputs) and "3/100000  reward" in printed(outputs)
            assert "from a reward\n" in printed(outputs)
            untouched = "import signal, sys; print('torch' in sys.modules, signal.getsignal(signal.SIGTERM).name)"
            assert printed(execute(untouched)) == "False SIG_DFL\n"
    stopped = max(numbered(out / "checkpoints"))
    assert stopped == len(tiny.read_metrics(out)) > 2
    for row in pq.read_table(out / "rollouts" / "step_000002").to_pylist():
        assert row["reward"] == approx(len(row["completion"]) / 2 + sum(map(row["completion"].count, "aeiou")))
    assert "return sum(letter in letters" in (out / "code/0/user/notebook/vowels.record").read_text()
    assert not [name for note in history.notes(out) for name in note.get("files", ()) if name.startswith("user/")]

    without_launcher(stopped + 1)
    with kernel(tmp_path, imports, f"# On other lines.\n{definitions}") as (execute, process):
        outputs = execute(last := last.replace("steps=20", f"steps={stopped + 1}"))
        assert printed(outputs).splitlines()[-1].startswith(f"outputs/notebook is finished after {stopped + 1} steps")
        assert "image/png" in outputs[-1].data
        shown = "import json; print(json.dumps([result.metrics, result.evals, str(result.model)]))"
        metrics, evals, model = json.loads(printed(execute(shown)))
        assert metrics == tiny.read_metrics(out) and [x["step"] for x in evals] == [0, 2, len(metrics)]
        assert Path(model) == out / "final"

        # The kernel dies as the next launcher starts.
        when(lambda: len(leftovers(tmp_path)) > 1, process.kill)
        with pytest.raises(RuntimeError, match="Kernel died"):
            execute(f"letters.add('y')\n{last}")
        tiny.until(lambda: not leftovers(tmp_path), seconds=30, pause=0.2)
