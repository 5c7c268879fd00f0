"""Agents in their own processes: results, roles, failures, and whole runs against the textbook."""

import json
import re
import signal
import sys
import zlib
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
import torch
from pytest import approx

from flatgrpo import reaper
from flatgrpo.errors import UserError
from run import run

import browser
import chatty
import forks
import served
import textbook
import tiny

HERE = Path(__file__).parent
AGENTS = HERE / "users_agents.py"
COMMAND = ["--agent.name", "", "--agent.command", json.dumps([sys.executable, "-S", str(AGENTS)])]
RIGHT = ["--rewards", json.dumps([{"name": f"{AGENTS}:right"}])]


def write_config(folder, agent="by_name", prompts=("one", "and two"), answer="yes"):
    chatty.save_model(folder / "model")
    (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": p, "answer": answer}) + "\n" for p in prompts))
    (folder / "run.toml").write_text(
        f"""
        output_dir = "{folder}/out"
        steps = 1
        model = {{ name = "{folder}/model", dtype = "float32" }}
        data.path = "{folder}/rows.jsonl"
        agent.name = "{agent if ":" in agent else f"{AGENTS}:{agent}"}"
        infer = {{ prompts_per_step = {len(prompts)}, group_size = 3, max_new_tokens = 8, max_staleness = 0 }}
        train = {{ optimizer = "sgd", lr = 1.0, max_grad_norm = 0 }}
        """
    )
    return folder / "run.toml"


def stored_rows(folder):
    """With plain pyarrow, by docs/formats.md. `allowed` has each token's set as a mask, or None."""
    rows, sets = pq.read_table(folder / "out/rollouts/step_000000").to_pylist(), []
    for row in rows:
        sets += row.get("allowed_sets") or ()
        row["allowed"] = [
            np.unpackbits(np.frombuffer(zlib.decompress(sets[i]), np.uint8), bitorder="little") if sets[i] else None
            for i in row.get("allowed_indices") or ()
        ]
    return rows


def check_against_textbook(folder, top_k=0):
    """One step of SGD at a rate of 1 moves the weights by the gradient. Each episode counts once, within its role."""
    rows, model, terms = stored_rows(folder), textbook.load(folder / "model"), []
    for row in rows:
        same = [x for x in rows if (x["group_id"], x.get("role")) == (row["group_id"], row.get("role"))]
        peers = list({x["episode_id"]: x["reward"] for x in same}.values())
        advantage = (row["reward"] - fmean(peers)) / (stdev(peers) + 1e-6)
        logits = textbook.distributions(model, row["input_ids"], row["temperature"])
        for place in np.flatnonzero(row["loss_mask"]):
            own, allowed = logits[place - 1], row["allowed"][place] if row["allowed"] else None
            if allowed is not None:
                own = own.masked_fill(torch.tensor(allowed[: len(own)] == 0), -torch.inf)
            if top_k:
                own = own.masked_fill(own < own.topk(top_k).values[-1], -torch.inf)
            logprob = own.log_softmax(-1)[row["input_ids"][place]]
            assert logprob.item() == approx(row["logprobs"][place], abs=1e-4)
            terms.append(-advantage * logprob)
    torch.stack(terms).mean().backward()
    trained = dict(textbook.load(folder / "out/final").named_parameters())
    moved = {name: (before - trained[name]).detach() for name, before in model.named_parameters()}
    assert textbook.relative_error(moved, {name: x.grad for name, x in model.named_parameters()}) < 1e-4
    (metrics,) = tiny.read_metrics(folder / "out")
    assert metrics["mismatch_kl"] < 1e-9 and abs(metrics["kl"]) < 1e-9 and metrics["tokens"] == len(terms)
    return rows


def test_a_framework_with_a_sub_agent_and_a_summary_gets_the_textbooks_gradient(tmp_path):
    config = write_config(tmp_path, f"{HERE}/framework_agent.py:solve")
    tiny.run(config, "--infer.max_new_tokens", 90, "--train.segment_len", 64, "--chat.preserve_all_thinking")
    rows = check_against_textbook(tmp_path)
    episodes = [json.loads(row["calls"]) for row in rows if row["calls"]]
    assert len(episodes) == 6 and sum(x["tokens"] for calls in episodes for x in calls) == sum(
        sum(x["loss_mask"]) for x in rows
    )
    for calls in episodes:
        lead, helper, *_, summary, verdict = calls
        assert lead["wrote"].count('{"name": "add"') and "Help." in helper["read"] and "Sum up." in summary["read"]
        assert re.search(r'\{"good": (true|false)\}$', verdict["wrote"])
    assert any(call["parent"] == 1 and not call["why"] for calls in episodes for call in calls)


def test_each_role_is_compared_with_itself_and_one_without_a_reward_is_not_trained(tmp_path):
    config = write_config(tmp_path, "duel")
    tiny.run(config, "--eval.path", tmp_path / "rows.jsonl", ranks=2)
    rows = check_against_textbook(tmp_path)
    assert sorted(row["role"] for row in rows) == ["o"] * 12 + ["x"] * 6
    assert pq.read_schema(next(tmp_path.glob("out/rollouts/*/*"))).metadata[b"format_version"] == b"5"
    (metrics,) = tiny.read_metrics(tmp_path / "out")
    assert metrics["role/x"] == approx(fmean(row["reward"] for row in rows if row["role"] == "x"))
    result = json.loads((tmp_path / "out/evals/step_000000.json").read_text())
    assert result["reward"] == result["role/o"] == -result["role/x"]

    if browser.CHROMIUM:
        tiny.script("report.py", tmp_path / "out")
        with browser.start() as tab:
            tab.open(tmp_path / "out/report.html")
            assert sorted(tab.texts(".player")) == ["o"] * 6 + ["x"] * 6
            titles = [title.partition(";")[0] for title in tab.texts(".episode:first-child .role")[:4]]
            assert titles == ["context of call 1 to x", "x wrote", "context of call 2 to referee", "referee wrote"]
            assert tab.texts(".turn pre")[0] == f"<s>user:{rows[0]['prompt'][8:]}"


def test_check_shows_the_tree_of_calls(tmp_path):
    printed = tiny.script("run.py", write_config(tmp_path, "duel"), "--check").stdout
    assert "Episode 0 as o: reward" in printed and "read: <s>user:" in printed
    assert re.search(r"call 4 to o; \d+ tokens?(; cut off)?; new row: it asks the same as call 1", printed)
    assert printed.count("'referee' have no reward") == 1


@pytest.mark.parametrize(("flags", "fallback"), [([], False), (["--infer.top_k", 3], False), ([], True)])
def test_a_json_schema_without_an_agent_is_trained_over_the_allowed_tokens(tmp_path, flags, fallback):
    schema = {"type": "object", "properties": {"a": {"type": "string", "maxLength": 3}}, "required": ["a"]}
    flags = [*flags, "--agent.name", "", "--infer.json_schema", json.dumps(schema | {"additionalProperties": False})]
    (tmp_path / "spread.py").write_text("def spread(completion_ids, **_): return [sum(x) for x in completion_ids]")
    flags += ["--rewards", json.dumps([{"name": f"{tmp_path}/spread.py:spread"}]), "--infer.max_new_tokens", 40]
    config, settings = write_config(tmp_path), tmp_path / "model/config.json"
    if fallback:  # a setting that the model's own forward ignores makes it fail the probe
        settings.write_text(json.dumps(json.loads(settings.read_text()) | {"logit_scale": 2}))
    assert ("plain forward" in tiny.run(config, *flags).stdout) == fallback
    for row in check_against_textbook(tmp_path, top_k=3 if "--infer.top_k" in flags else 0):
        assert len(json.loads(row["completion"])["a"]) <= 3 and row["finish_reason"] == "stop"


def test_a_result_is_a_reward_or_text_or_the_last_reply(tmp_path):
    config = write_config(tmp_path, prompts=["number", "text", "none"])
    for row in chatty.roll_out(config, *RIGHT):
        kind = row["prompt"][8:].partition("<")[0]
        own = 7 if kind == "number" else None
        assert (row["reward_by_name"], row["reward_right"]) == (own, kind == "text") and row["reward"] == (own or 0) + (
            kind == "text"
        )


def test_without_a_prompt_column_rewards_get_the_first_request_and_a_short_reply_is_not_truncated(tmp_path):
    config = write_config(tmp_path, "judged")
    (tmp_path / "rows.jsonl").write_text('{"question": "why?"}')
    rows = chatty.roll_out(config, "--rewards", json.dumps([{"name": f"{AGENTS}:sees_question"}]))
    assert {(row["reward"], row["finish_reason"]) for row in rows} == {(1, "stop")}


def test_a_key_that_is_read_at_import_is_the_episodes(tmp_path):
    (tmp_path / "client.py").write_text("import os\nKEY = os.environ['OPENAI_API_KEY']")
    (tmp_path / "early.py").write_text(
        "from client import KEY\nfrom users_agents import say\ndef solve(): return len(say('q', api_key=KEY)) * 0 + 1"
    )
    assert [row["reward"] for row in chatty.roll_out(write_config(tmp_path, f"{tmp_path}/early.py:solve"))] == [1] * 6


def test_a_command_gets_the_row_and_prints_its_result(tmp_path):
    assert [row["reward"] for row in chatty.roll_out(write_config(tmp_path, answer=2.5), *COMMAND)] == [2.5] * 6


FAILURES = {
    "silent": "made no call to the model. Check that it takes base_url",
    "raises": "raised OSError: no disk",
    "hangs": r"did not finish in 2 s.*agent\.timeout",
    "exits": "ended its process without a result",
    "endless": r"HTTPError.*used up its 3 calls \(agent\.max_calls\)",
    "text": r"returned 'yes'\. Return a reward, or add a \[\[rewards\]\]",
    "list": r"returned \[1\]",
    "misnamed": r"roles \['x'\], but its requests name the models \['m'\]",
}


def test_a_failure_is_explained_and_harms_no_other_episode(tmp_path):
    flags = [
        "--infer.group_size",
        1,
        "--agent.timeout",
        2,
        "--agent.max_calls",
        3,
        "--infer.on_reward_error",
        "invalid",
    ]
    prompts = [*FAILURES, "number"]
    rows = chatty.roll_out(write_config(tmp_path, prompts=prompts), *flags)
    for row in rows:
        if prompts[row["prompt_id"]] == "number":
            assert row["reward"] == 7
        else:
            assert row["reward"] is None and re.search(FAILURES[prompts[row["prompt_id"]]], row["scoring_error"])
    assert len({row["prompt_id"] for row in rows}) == len(prompts)


@pytest.mark.parametrize(
    ("prompt", "flags", "message"),
    [
        ("raises", [], "(?s)row 1, the agent raised OSError: no disk.*line"),
        ("raises", COMMAND, "exited with status 1. It said:\nno disk"),
        ("list", COMMAND, "printed 'done' as its last line"),
        ("q", [*COMMAND[:3], '["no-such-program"]'], 'no program "no-such-program"'),
        ("q", COMMAND[2:], "both set"),
        ("number", ["--rewards", '[{"name": "exact_match"}]'], "could be a reward or an answer for exact_match"),
        ("none", ["--rewards", '[{"name": "exact_match", "weight": 0}]'], "returned None. Return a reward"),
        ("q", ["--agent.name", f"{AGENTS}:sometimes_roles", "--infer.group_size", 8], "Return a dict in all of them"),
        ("q", ["--data.system_prompt", "Be good."], "data.system_prompt would have no effect"),
        ("q", ["--agent.name", f"{AGENTS}:right"], 'no column "completions".*The agent right needs it'),
        ("q", ["--agent.name", "", *RIGHT, "--infer.json_schema", '{"type": "x"}'], "cannot be enforced"),
    ],
    ids=range(11),
)
def test_by_default_a_failure_stops_the_run(tmp_path, prompt, flags, message):
    with pytest.raises(UserError, match=message):
        chatty.roll_out(write_config(tmp_path, prompts=[prompt]), *flags)


def test_an_episodes_processes_and_key_end_with_it(tmp_path):
    (notes := tmp_path / "notes").touch()
    config = write_config(tmp_path, "litters", answer=str(notes))
    assert len(chatty.roll_out(config, "--agent.concurrency", 1)) == len(notes.read_text().splitlines()) / 2 == 6


def test_agents_die_with_a_sampler_that_is_killed(tmp_path):
    with forks.running("run.py", write_config(tmp_path, prompts=["hangs"]), "--check") as process:

        def family():
            return psutil.Process(process.pid).children(recursive=True)

        tiny.until(lambda: len(family()) >= 5)  # the reaper, the fork server and three episodes
        started = family()
    tiny.until(lambda: not any(map(reaper.alive, started)), 20)


def test_a_notebooks_agent_trains_with_everything_on_and_is_served(tmp_path):
    def solve(prompt, base_url, api_key):
        from urllib.request import Request, urlopen

        body = json.dumps({"messages": [{"role": "user", "content": prompt}]}).encode()
        with urlopen(Request(f"{base_url}/chat/completions", body, {"x-api-key": api_key})) as response:
            return json.load(response)["choices"][0]["message"]["content"].count("a")

    config = write_config(tmp_path, "solve")
    mix = [{"name": name, "path": [{"prompt": f"{name} {i}"} for i in range(4)]} for name in "ab"]
    settings = dict(agent={"name": solve}, lora={"rank": 2}, infer={"resample_rounds": 1}, train={"lr": 0.1})
    settings |= dict(data={"path": "", "mix": mix, "curriculum": "learnable"}, eval={"keep_best": True, "every": 1})
    result = run(config, eval_dataset=["held", "out"], **settings)
    assert len(result.evals) == 2 and (tmp_path / "out/best").exists() and result.metrics[0]["mismatch_kl"] < 1e-9

    with forks.running("serve.py", tmp_path / "out", "--port", 0, "--temperature", 0) as server:
        tiny.until(lambda: "ANTHROPIC_API_KEY" in server.output() or server.exitcode is not None)
        origin, key = re.search(r"ANTHROPIC_BASE_URL=(\S+) ANTHROPIC_API_KEY=(\S+)", server.output()).groups()
        with served.clients(origin, key) as clients:
            replies = [
                clients.chat.create(model="m", messages=[{"role": "user", "content": x}]) for x in ("held", "out")
            ]
        psutil.Process(server.pid).send_signal(signal.SIGINT)
        server.join(20)
        assert server.exitcode == 130 and "after 1 steps" in server.output() and "Traceback" not in server.output()
    records = pq.read_table(tmp_path / "out/evaluated/step_000001/samples.parquet").to_pylist()
    assert sorted(x.choices[0].message.content for x in replies) == sorted(x["completion"] for x in records)


def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(tmp_path):
    flags = [write_config(tmp_path, "solve"), "--agent.concurrency", 1, "--train.lr", 0.05]
    tiny.run(*flags, "--steps", 2, "--output_dir", tmp_path / "whole")
    for steps in (1, 2):
        tiny.run(*flags, "--steps", steps)
    assert torch.equal(tiny.flat(tmp_path / "out/final"), tiny.flat(tmp_path / "whole/final"))


def test_a_slow_reward_uses_up_none_of_another_agents_time(tmp_path):
    """The first group's reward holds up the sampler for longer than the limit, while the second group's agents wait."""
    (tmp_path / "late.py").write_text(
        f"""
import os, time, urllib.request, json

def solve(prompt, base_url, api_key):
    while prompt == "late" and not os.path.exists("{tmp_path}/scored"):
        time.sleep(0.01)
    body = json.dumps(dict(model="m", messages=[dict(role="user", content=prompt)])).encode()
    headers = {{"Authorization": "Bearer " + api_key, "Content-Type": "application/json"}}
    urllib.request.urlopen(urllib.request.Request(base_url + "/chat/completions", body, headers))

def judge(completions, **_):
    time.sleep(0 if os.path.exists("{tmp_path}/scored") else 4)
    open("{tmp_path}/scored", "w").close()
    return [1.0] * len(completions)
"""
    )
    config = write_config(tmp_path, f"{tmp_path}/late.py:solve", ("early", "late"))
    rewards = json.dumps([{"name": f"{tmp_path}/late.py:judge"}])
    tiny.run(config, "--rewards", rewards, "--agent.timeout", 3.5, "--infer.max_staleness", 1)
    assert [row["reward"] for row in stored_rows(tmp_path)] == [1.0] * 6
