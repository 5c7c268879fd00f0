"""Headless Chromium, driven through its debugging pipe."""

import base64
import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
FLAGS += " --allow-pre-commit-input"  # or a click before the first frame is dropped
FLAGS += " --disable-component-update --remote-debugging-pipe" + " --no-sandbox" * (os.geteuid() == 0)


@contextlib.contextmanager
def start(width=1280, height=900):
    """A tab. `events` holds what it has reported since the last `open`."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        # Chromium reads commands from descriptor 3 and answers on 4. `timeout` ends one that hangs.
        shell = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", "timeout", "600"]
        command = [*shell, CHROMIUM, *FLAGS.split(), f"--user-data-dir={profile}"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as child:
            try:
                yield _tab(child, width, height)
            finally:
                os.killpg(child.pid, signal.SIGKILL)


def _tab(child, width, height):
    numbers, events, session, received = itertools.count(1), [], {}, bytearray()

    def receive():
        while 0 not in received:
            chunk = child.stdout.read1()
            assert chunk, "Chromium has exited"
            received.extend(chunk)
        message, _, received[:] = received.partition(b"\0")
        return json.loads(message)

    def call(method, **params):
        request = {"id": next(numbers), "method": method, "params": params} | session
        child.stdin.write(json.dumps(request).encode() + b"\0")
        child.stdin.flush()
        while (message := receive()).get("id") != request["id"]:
            events.append(message)
        assert "error" not in message, message
        return message["result"]

    def evaluate(expression):
        answer = call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        assert not [event for event in events if event["method"] == "Runtime.exceptionThrown"]
        return answer["result"].get("value")

    def open_page(path, fragment=""):
        for url in ("about:blank", Path(path).as_uri() + fragment):
            events.clear()
            call("Page.navigate", url=url)
            while not any(event["method"] == "Page.loadEventFired" for event in events):
                events.append(receive())

    def click(selector, across=0.5):
        node = f"document.querySelector({json.dumps(selector)})"
        box = evaluate(f"{node}.scrollIntoView({{block: 'center'}}), {node}.getBoundingClientRect().toJSON()")
        place = dict(x=box["x"] + box["width"] * across, y=box["y"] + box["height"] / 2, button="left", clickCount=1)
        for kind in ("mousePressed", "mouseReleased"):
            call("Input.dispatchMouseEvent", type=kind, **place)

    def texts(selector):
        return evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map(node => node.textContent)")

    def screenshot(path):
        Path(path).write_bytes(base64.b64decode(call("Page.captureScreenshot")["data"]))

    session |= call("Target.attachToTarget", flatten=True, **call("Target.createTarget", url="about:blank"))
    for domain in ("Page", "Runtime", "Network"):
        call(f"{domain}.enable")
    call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)
    return SimpleNamespace(
        open=open_page, evaluate=evaluate, click=click, texts=texts, screenshot=screenshot, events=events, call=call
    )
