"""Runs a headless Chromium and drives its tabs."""

import asyncio
import base64
import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --disable-background-timer-throttling
    --disable-renderer-backgrounding --remote-debugging-port=0""".split()


class ProtocolError(Exception):
    """An error response to a DevTools command."""


class Page:
    """A tab, driven over the DevTools protocol."""

    ids = itertools.count()

    def __init__(self, socket):
        self.socket, self.session = socket, {}

    async def call(self, method, **params):
        number = next(self.ids)
        await self.socket.send(json.dumps({"id": number, "method": method, "params": params, **self.session}))
        while (answer := json.loads(await self.socket.recv())).get("id") != number:
            pass
        if "error" in answer:
            raise ProtocolError(answer)
        return answer["result"]

    async def open(self, url, preload_script):
        target = await self.call("Target.createTarget", url="about:blank", newWindow=True)
        self.session = await self.call("Target.attachToTarget", flatten=True, **target)
        await self.call("Page.enable")
        await self.call("Page.addScriptToEvaluateOnNewDocument", source=preload_script)
        await self.call("Page.navigate", url=url)
        await self.wait_for_load()

    async def reload(self):
        await self.value("window.stale = true")
        await self.call("Page.reload")
        await self.wait_for_load()

    async def wait_for_load(self):
        while True:
            # An evaluation fails if the navigation destroys its execution context.
            with contextlib.suppress(ProtocolError):
                return await self.until("document.readyState + (!!document.forms.door && !window.stale)", "completetrue")

    async def value(self, expression):
        answer = await self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    async def until(self, expression, expected):
        for _ in range(1200):
            if (value := await self.value(expression)) == expected:
                return
            await asyncio.sleep(0.05)
        raise AssertionError(f"{expression} is {value!r}, not {expected!r}")

    async def shows(self, selector, *texts):
        found = f"[...document.querySelectorAll('{selector}')].filter(it => it.checkVisibility())"
        await self.until(f"{found}.map(it => it.textContent)", list(texts))

    async def holds(self, field, text):
        await self.until(f"document.getElementById('{field}').value", text)

    async def click(self, selector):
        await self.value(f"document.querySelector('{selector}').click()")

    async def type(self, field, text):
        await self.value(f"document.getElementById('{field}').select()")
        await self.call("Input.insertText", text=text)

    async def enter(self, field, text):
        await self.type(field, text)
        await self.call("Input.dispatchKeyEvent", type="keyDown", key="Enter", text="\r", windowsVirtualKeyCode=13)

    async def resize_viewport(self, width, height):
        await self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)
        await self.until("[innerWidth, innerHeight]", [width, height])

    async def save_screenshot(self, name, width=1000, scheme="light"):
        for output_directory in sys.argv[2:]:
            await self.resize_viewport(width, 680)
            await self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
            picture = await self.call("Page.captureScreenshot")
            Path(output_directory, f"{name}.png").write_bytes(base64.b64decode(picture["data"]))


@contextlib.contextmanager
def launch():
    """Gives the address of the DevTools socket."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        sandbox = ["--no-sandbox"] if os.geteuid() == 0 else []
        command = ["chromium", *FLAGS, *sandbox, f"--user-data-dir={profile}", "about:blank"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as browser:
            try:
                lines = (re.search(r"ws://\S+", line) for line in browser.stderr)
                address = next(filter(None, lines))[0]
                # Chromium would block on a full pipe.
                threading.Thread(target=browser.stderr.read, daemon=True).start()
                yield address
            finally:
                os.killpg(browser.pid, signal.SIGKILL)
