"""Agents as a user would write them, on nothing but the standard library, so that they start at once."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen


def say(text, base_url=None, api_key=None, **fields):
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": text}]} | fields).encode()
    url, key = base_url or os.environ["OPENAI_BASE_URL"], api_key or os.environ["OPENAI_API_KEY"]
    with urlopen(Request(f"{url}/chat/completions", body, {"authorization": f"Bearer {key}"})) as response:
        return json.load(response)["choices"][0]["message"]["content"]


def solve(prompt, base_url, api_key):
    assert os.environ.get("OPENAI_API_KEY") != api_key  # a judge that it calls must not reach the policy
    return len(say(prompt, base_url, api_key))


async def by_name(prompt, answer):
    """Does what its row's prompt says."""
    if prompt == "silent":
        return 1.0
    say(prompt)
    if prompt == "raises":
        raise OSError("no disk")
    if prompt == "hangs":
        time.sleep(600)
    if prompt == "exits":
        os._exit(0)
    while prompt == "endless":
        say(prompt)
    return {"text": answer, "list": [1], "misnamed": {"x": 1}, "number": 7}.get(prompt)


def duel(prompt):
    """Two players, and a referee who gets no reward."""
    x = say(prompt, model="x")
    say(x + "?", model="referee")
    o = say(prompt + x, model="o") + say(prompt, model="o")
    return {"x": len(x) - len(o), "o": len(o) - len(x), "unused": 5}


def sometimes_roles(prompt):
    import random

    say(prompt, model="x")
    return {"x": 1} if random.random() < 0.5 else -1


def judged(question):
    say(question, max_tokens=1)
    return "text"


def sees_question(prompts, **_):
    return [float(messages == [{"role": "user", "content": "why?"}]) for messages in prompts]


def litters(answer):
    """Leaves a daemon behind, and notes it with its key in the file `answer`. It finds those of earlier ones dead."""
    import psutil

    for pid, key in map(str.split, Path(answer).read_text().splitlines()):
        assert not psutil.pid_exists(int(pid)) or psutil.Process(int(pid)).status() == "zombie"
        try:
            say("q", api_key=key)
            raise AssertionError("an old key works")
        except HTTPError as error:
            assert error.code == 401
    say("q")
    unmarked = subprocess.Popen(["sleep", "600"], start_new_session=True, env={}).pid
    orphan = subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True, start_new_session=True)
    with open(answer, "a") as file:
        for pid in (unmarked, int(orphan)):
            print(pid, os.environ["OPENAI_API_KEY"], file=file)
    return 1.0


def right(completions, answer, **_):
    return [float(text == gold) for text, gold in zip(completions, answer, strict=True)]


if __name__ == "__main__":
    row = json.load(sys.stdin)
    assert os.environ["ANTHROPIC_BASE_URL"] + "/v1" == os.environ["OPENAI_BASE_URL"]
    print("chatter", say(row["prompt"]), sep="\n")
    if row["prompt"] == "raises":
        sys.exit("no disk")
    print("done" if row["prompt"] == "list" else json.dumps(row["answer"]))
