"""We delete and overwrite only what we wrote, and a key stays where the user put it."""

import json

import pytest

from flatgrpo.config import load_config
from flatgrpo.errors import UserError, printable
from flatgrpo.redact import hide_known, redact
from flatgrpo.runs.resume import Resume
from flatgrpo.runs.run_dir import RunDir

import chatty
import dialects
import tiny

KEY, NEW_KEY, IN_FILE = "hunter2-hunter2", "swordfish-77", "sk-" + "A1" * 12


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def begin(*arguments):
    run = RunDir(load_config(list(map(str, arguments))))
    with run.claim("trainer"):
        return Resume(run).begin()


@pytest.mark.parametrize(
    "name", ["abandoned/draft.txt", "weights/step_500/model.pt", "evals/step_500.json", "stuck/a", "config.json"]
)
def test_a_first_run_is_refused_before_it_touches_a_users_file(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match="another output_dir"):
        begin("--output_dir", tmp_path)
    assert contents(tmp_path) == {name: b"{}"}


def test_a_log_and_another_programs_rollouts_are_no_obstacle(tmp_path):
    (tmp_path / "train.log").write_text("mine")
    (part,) = tiny.write_rollouts(tmp_path, [{"input_ids": [1, 2], "advantages": 1.0}])
    assert begin("--output_dir", tmp_path).step == 0 and part.exists()


def test_another_task_does_not_take_over_the_default_folder(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.toml").write_text('model.name = "m"\ndata.path = "a.jsonl"')
    begin("a.toml")
    (tmp_path / "outputs/demo/metrics.jsonl").touch()
    with pytest.raises(UserError, match=r"the default output_dir, holds another run: data\.path was"):
        begin("a.toml", "--data.path", "b.jsonl")
    assert begin("a.toml", "--train.lr", 0.5) and begin(
        "a.toml", "--data.path", "b.jsonl", "--output_dir", "outputs/demo"
    )


def test_more_steps_and_a_new_key_lose_no_file_and_show_no_key(model_folder, tmp_path):
    config, out = tiny.write_config(tmp_path, model_folder(), reward="judged"), tmp_path / "out"
    (tmp_path / "keys.py").write_text(f'OTHER = "{IN_FILE}"')
    (tmp_path / "keys.py").chmod(0o600)
    (tmp_path / "run.toml").chmod(0o600)
    with (tmp_path / "rewards.py").open("a") as file:
        file.write("import keys\ndef judged(completions, api_key):\n    return count_a(completions)\n")
    flags = [config, "--eval.path", tmp_path / "prompts.jsonl", "--eval.keep_best", "--weights.keep_last", 1]
    printed = tiny.run(*flags, "--steps", 1, "--rewards.0.kwargs.api_key", KEY).stdout
    mine = {"final/model.gguf": b"a", "final/README.md": b"b", "weights/step_000001/notes/1.txt": b"c"}
    mine |= {"final/awq/config.json": b"d", "final/eval_config.json": b"e", "final/my_adapter.safetensors": b"f"}
    for name, content in mine.items():
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_bytes(content)
    (tmp_path / "keys.py").write_text(f'OTHER = "{IN_FILE}B"')

    printed += tiny.run(*flags, "--steps", 3, "--rewards.0.kwargs.api_key", NEW_KEY).stdout
    assert "rewards changes" not in printed and "code has changed" not in printed and "starts anew" not in printed
    found = contents(out)
    assert [found.get(name) or found[f"kept/{name}"] for name in mine] == list(mine.values())
    assert b"after 3 steps" in found["final/README.flatgrpo.md"]
    assert [name for name in found if name.startswith("kept/")] == ["kept/weights/step_000001/notes/1.txt"]

    printed += tiny.script("report.py", "--compare", out / "evals/step_000000.json", out).stdout
    printed += tiny.script("report.py", out).stdout
    for name, content in (contents(out) | {"printed": printed.encode()}).items():
        assert KEY.encode() not in content and NEW_KEY.encode() not in content, name
    for path in (out / "config.json", out / "sampler.json", out / "changes.jsonl", *out.glob("code/*/**/keys.py")):
        assert path.stat().st_mode & 0o077 == 0, path

    (tmp_path / "held.parquet").write_text("mine")
    result = tiny.script("eval.py", *flags, "--records", tmp_path / "held.parquet", check=False)
    assert "already there" in result.stdout and (tmp_path / "held.parquet").read_text() == "mine"


def test_keys_are_told_from_other_settings():
    keys = {"apiKey": "x", "openai_api_key": "y", "password": KEY, "headers": {"Authorization": "Bearer z"}}
    keys |= {"HF_TOKEN": "abc", "judge": IN_FILE, "url": f"https://me:{KEY}@host/v1?key={NEW_KEY}&n=1"}
    keys |= {"pwd": "a b", "token": "abc", "api_keys": {"a": "b"}, "dsn": "host=db password=hunter2", "my_key": KEY}
    hidden = json.dumps(redact(keys, "kwargs"))
    assert hidden.count("(hidden)") == 13 and "@host/v1?key=(hidden)&n=1" in hidden
    others = {
        "sort_key": "level",
        "stop_token": "</s>",
        "answer_key": "solution_v2",
        "max_tokens": 5,
        "key_file": "a-1.json",
    }
    assert redact(others, "kwargs") == others


def test_a_tools_error_reaches_the_model_without_its_key(tmp_path, monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", "from-the-environment-1")
    (tmp_path / "web.py").write_text(
        'import os\ndef look() -> str:\n    """Look."""\n'
        "    raise OSError(f'429 for url: https://host/?q=a&api_key=in2the2file, {os.environ[\"SEARCH_API_KEY\"]}')"
    )
    task = dialects.load(tmp_path, chatty.TEMPLATE, "--chat.tools", json.dumps([f"{tmp_path}/web.py:look"]))
    _, (result,) = chatty.answers(task, '<tool_call>{"name": "look"}</tool_call>')
    assert result["content"] == "Error: OSError: 429 for url: https://host/?q=a&api_key=(hidden), (hidden)"


def test_a_secret_that_the_model_is_to_find_stays_in_a_result():
    redact({"secret": "treasure-1", "api_key": "not-for-the-model"}, "kwargs")
    assert hide_known("treasure-1 not-for-the-model", passwords=False) == "treasure-1 (hidden)"


def test_text_cannot_turn_the_terminals_direction():
    assert printable("a\u202eb\u2066\x1b é") == r"a\u202eb\u2066\x1b é"
