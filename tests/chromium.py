"""Opens a page in headless Chromium, and drives it through the DevTools pipe."""

import base64
import json
import os
import select
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress

import debian
from harness import wait_for

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--no-proxy-server",
    "--no-first-run",
    "--hide-scrollbars",
    "--remote-debugging-pipe",
]


def find(folder):
    """The program, and the environment that it needs."""
    if program := shutil.which("chromium") or shutil.which("chromium-browser"):
        return program, {}
    root = debian.unpacked("chromium", "fonts-dejavu-core")
    fonts = f"<dir>{root}/usr/share/fonts</dir><cachedir>{root}/font-cache</cachedir>"
    default = "<edit name='family' mode='append'><string>DejaVu Sans</string></edit>"
    (folder / "fonts.conf").write_text(f"<fontconfig>{fonts}<match>{default}</match></fontconfig>")
    patterns = ("lib/*-linux-gnu", "usr/lib/*-linux-gnu", "usr/lib/*-linux-gnu/pulseaudio")
    libraries = ":".join(str(path) for pattern in patterns for path in root.glob(pattern))
    env = {"LD_LIBRARY_PATH": libraries, "FONTCONFIG_FILE": str(folder / "fonts.conf")}
    return root / "usr/lib/chromium/chromium", env


class Page:
    def __init__(self, commands, answers, log):
        self.commands, self.answers, self.log = commands, answers, log
        self.unread, self.events, self.calls, self.session = b"", [], 0, {}

    def receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.answers], [], [], 120)[0], "Chromium does not answer"
            more = os.read(self.answers, 1 << 20)
            assert more, f"Chromium ended:\n{self.log.read_text()}"
            self.unread += more
        message, self.unread = self.unread.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]

    def call(self, method, **params):
        self.calls += 1
        message = {"id": self.calls, "method": method, "params": params, **self.session}
        os.write(self.commands, json.dumps(message).encode() + b"\0")
        while (answer := self.receive()).get("id") != self.calls:
            pass
        assert "error" not in answer, answer
        return answer["result"]

    def open(self, path, width=1160, height=800):
        self.session = {}
        target = self.call("Target.createTarget", url="about:blank")["targetId"]
        self.session = self.call("Target.attachToTarget", targetId=target, flatten=True)
        self.events = []
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        answer = self.call("Page.navigate", url=path.as_uri())
        assert "errorText" not in answer, f"{path}: {answer['errorText']}"
        has_loaded = "location.protocol == 'file:' && document.readyState == 'complete'"
        wait_for(lambda: self.evaluate(has_loaded))

    def reload(self):
        loads = len(self.happened("Page.loadEventFired"))
        self.call("Page.reload")
        while len(self.happened("Page.loadEventFired")) == loads:
            self.receive()

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def move_pointer(self, x, y):
        self.call("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=y)

    def press_or_release(self, kind, x, y, count=1):
        self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=count)

    def place(self, selector, across=0.5, down=0.5):
        """A place on an element, given as fractions of its size. It is scrolled into view."""
        element = f"document.querySelector({json.dumps(selector)})"
        self.evaluate(f"{element}.scrollIntoView({{ block: 'center', inline: 'nearest' }})")
        box = self.evaluate(f"{element}.getBoundingClientRect().toJSON()")
        return box["x"] + box["width"] * across, box["y"] + box["height"] * down

    def click(self, selector, times=1):
        place = self.place(selector)
        for count in range(1, times + 1):
            self.press_or_release("mousePressed", *place, count)
            self.press_or_release("mouseReleased", *place, count)

    def drag(self, start, end):
        self.press_or_release("mousePressed", *start)
        self.call("Input.dispatchMouseEvent", type="mouseMoved", x=end[0], y=end[1], button="left")
        self.press_or_release("mouseReleased", *end)

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))

    def happened(self, *methods):
        return [event["params"] for event in self.events if event.get("method") in methods]

    def console(self):
        """Every exception, console message and browser complaint since the page was opened."""
        return self.happened(
            "Runtime.exceptionThrown", "Runtime.consoleAPICalled", "Log.entryAdded"
        )


@contextmanager
def browser(folder):
    program, env = find(folder)
    (their_in, commands), (answers, their_out) = os.pipe(), os.pipe()
    # Chromium's own sandbox starts neither for root nor from an unpacked package.
    unsandboxed = ["--no-sandbox"] if os.geteuid() == 0 or env else []
    # It takes its commands on descriptor 3, and answers on 4.
    shell = ["bash", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "bash"]
    with open(folder / "chromium.log", "w") as log:
        process = subprocess.Popen(
            [*shell, program, *FLAGS, *unsandboxed, f"--user-data-dir={folder}/profile"],
            stdin=their_in,
            stdout=their_out,
            stderr=log,
            env={**os.environ, **env, "HOME": str(folder)},
            start_new_session=True,
        )
    os.close(their_in)
    os.close(their_out)
    try:
        yield Page(commands, answers, folder / "chromium.log")
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        os.close(commands)
        os.close(answers)
