"""Pass what a run writes to metrics.jsonl and evals/ on to one of accelerate's trackers. trackers.py starts this.

The first line of its input is its order, as JSON. Anything after that tells it to send the rest and finish.
It is run by its path, so it imports nothing of ours.
"""

import contextlib
import faulthandler
import hashlib
import json
import os
import select
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

PATIENCE = 600  # seconds for a call of the tracker, after which it counts as hanging
Values = dict[str, float]


def news(out: Path, sent: dict[str, Any], read: dict[str, Any]) -> Iterator[tuple[int, Values]]:
    """Each step and held-out result that `sent` lacks, and then has. `read` saves reading them again."""
    with contextlib.suppress(OSError), open(out / "metrics.jsonl", "rb") as file:  # or else next time
        file.seek(read.get("bytes", 0))
        while (line := file.readline()).endswith(b"\n"):
            read["bytes"] = file.tell()
            if (step := (record := json.loads(line))["step"]) >= sent["steps"]:
                sent["steps"] = step + 1
                yield step, _numbers(record, "")
    for path in sorted(out.glob("evals/step_*.json")):
        with contextlib.suppress(OSError):
            if path.name not in read:
                read[path.name] = digest = hashlib.sha256(content := path.read_bytes()).hexdigest()[:16]
                if sent["evals"].get(path.name) != digest:  # a resume may evaluate a step again
                    sent["evals"][path.name], result = digest, json.loads(content)
                    values = _numbers(result, "eval/")
                    for name, own in result.get("sets", {}).items():
                        values |= _numbers(own, f"eval/{name}/")
                    yield result["step"], values


def _numbers(record: dict[str, Any], prefix: str) -> Values:
    return {prefix + name: x for name, x in record.items() if isinstance(x, int | float) and name != "step"}


def start(order: dict[str, Any], sent: dict[str, Any]) -> tuple[Any, Callable[[int, Values], None]]:
    """The tracker, in the run that `sent` names, and a function that logs to it."""
    from accelerate import PartialState, tracking

    PartialState(cpu=True)  # its trackers' logging needs one
    kwargs = {"name": order["name"]} | order["kwargs"]
    if order["tracker"] == "wandb":
        os.environ.setdefault("WANDB_DIR", f"{order['folder']}/trackers")
        tracker = tracking.WandBTracker(sent["project"], **{"id": sent["id"], "resume": "allow"} | kwargs)
        tracker.start()
        # wandb drops what is logged below its own step: a late evaluation, and the steps that a resume makes again.
        tracker.run.define_metric("*", step_metric="step")
        tracker.store_init_configuration(order["settings"])
        return tracker, lambda step, values: tracker.log(values | {"step": step})
    tracker = tracking.TrackioTracker(sent["project"], **kwargs)
    tracker.start()
    tracker.run.id = sent["id"]  # its `resume` goes by the name, which a run in another folder may have too
    tracker.store_init_configuration(order["settings"])
    tracker.run.config.pop("allow_val_change", None)  # accelerate's argument, which trackio takes for a setting
    return tracker, lambda step, values: tracker.log(values, step=step)


def main() -> None:
    order = json.loads(open(0, "rb", buffering=0, closefd=False).readline())  # noqa: SIM115 (the rest stays unread)
    out, told, shown = Path(order["folder"]), os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what the tracker prints goes to its log
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    sent = json.loads((path := out / "trackers" / f"{order['tracker']}.json").read_text())
    tracker, log = start(order, sent)
    if order["tracker"] == "wandb" and tracker.run.url:
        with contextlib.suppress(OSError):
            os.write(shown, f"wandb: {tracker.run.url}\n".encode())
    read: dict[str, Any] = {}
    last = False
    while not last:
        last, before = bool(select.select([told], [], [], 1)[0]), json.dumps(sent)
        faulthandler.dump_traceback_later(PATIENCE, exit=True)
        for step, values in news(out, sent, read):
            log(step, values)
        if (now := json.dumps(sent)) != before:
            (temporary := path.with_name(f".{path.name}.tmp")).write_text(now)
            temporary.replace(path)
    tracker.finish()


if __name__ == "__main__":
    try:
        main()
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        print(f"\nFAILED {type(error).__name__}: {' '.join(str(error).split())}", file=sys.stderr, flush=True)
        os._exit(1)  # a tracker's handlers at exit may hang
    os._exit(0)
