"""Opens a page in headless Chromium, and drives it through the DevTools pipe."""

import base64
import fcntl
import json
import os
import select
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
HOME = Path(os.environ.get("ROUNDPEN_HOME") or CACHE / "roundpen") / "chromium"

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


def unpack_debian_packages(root):
    """Unpacks Chromium and the libraries that this system lacks. Needs no root."""
    assert shutil.which("apt-get"), "no chromium on PATH, and no apt-get to fetch it with"
    with tempfile.TemporaryDirectory() as scratch:
        for folder in ("lists/partial", "archives/partial"):
            Path(scratch, folder).mkdir(parents=True)
        options = [f"Dir::State::lists={scratch}/lists", f"Dir::Cache={scratch}"]
        apt = ["apt-get", "-qq", "-oDebug::NoLocking=1", *(f"-o{option}" for option in options)]
        download = ["install", "--download-only", "--no-install-recommends", "--reinstall"]
        subprocess.run([*apt, "update"], check=True, timeout=200)
        subprocess.run([*apt, *download, "chromium", "fonts-dejavu-core"], check=True, timeout=400)
        for package in Path(scratch, "archives").glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, root], check=True)
    fonts = f"<dir>{root}/usr/share/fonts</dir><cachedir>{root}/font-cache</cachedir>"
    default = "<edit name='family' mode='append'><string>DejaVu Sans</string></edit>"
    (root / "fonts.conf").write_text(f"<fontconfig>{fonts}<match>{default}</match></fontconfig>")


def find():
    """The program, and the environment that it needs."""
    if program := shutil.which("chromium") or shutil.which("chromium-browser"):
        return program, {}
    root = HOME / "root"
    root.mkdir(parents=True, exist_ok=True)
    with open(HOME / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (root / "fonts.conf").exists():
            unpack_debian_packages(root)
    patterns = ("lib/*-linux-gnu", "usr/lib/*-linux-gnu", "usr/lib/*-linux-gnu/pulseaudio")
    libraries = ":".join(str(path) for pattern in patterns for path in root.glob(pattern))
    env = {"LD_LIBRARY_PATH": libraries, "FONTCONFIG_FILE": str(root / "fonts.conf")}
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
        self.call("Page.navigate", url=path.as_uri())
        while not self.evaluate(
            "location.protocol == 'file:' && document.readyState == 'complete'"
        ):
            pass

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def move_pointer(self, x, y):
        self.call("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=y)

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
    program, env = find()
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
