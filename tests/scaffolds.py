"""Makes, builds and checks plugins as their authors do, outside the repository."""

import fcntl
import hashlib
import json
import os
import re
import shutil
import subprocess
from functools import cache

from components import TARGET, kit
from harness import ROOT, contents

SOURCES = {"rust": "src/lib.rs", "python": "plugin.py", "js": "plugin.js", "ts": "plugin.ts"}


@cache
def node_modules():
    """The npm packages of the JavaScript and TypeScript scaffolds, installed once."""
    template = (ROOT / "host/kit/templates/ts/package.json.in").read_text()
    manifest, folder = template.replace("{{name}}", "tools"), TARGET / "node"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        installed = folder / "installed"
        if not installed.exists() or installed.read_text() != manifest:
            (folder / "package.json").write_text(manifest)
            command = ["npm", "install", "--no-audit", "--no-fund", "--no-update-notifier"]
            subprocess.run(command, cwd=folder, check=True, timeout=400)
            installed.write_text(manifest)
    return folder / "node_modules"


def scaffold(parent, kind, lang, source=None):
    """The folder of a new plugin, with `source` in place of the scaffold's code if it is given."""
    folder = parent / f"{lang}-{kind}"
    kit("new", folder.name, "--kind", kind, "--lang", lang, cwd=parent)
    if lang in ("js", "ts"):
        (folder / "node_modules").symlink_to(node_modules())
    if source:
        (folder / SOURCES[lang]).write_text(source)
    return folder


def build(folder):
    kit("build", cwd=folder)
    return folder / f"{folder.name}.wasm"


def build_once(folder):
    """Like `build`, but keeps the component until the project, the SDK or the toolchain changes."""
    inputs = contents(folder) | contents(ROOT / "host/kit/src/toolchain")
    parts = [inputs[file] for file in sorted(inputs)] + [(ROOT / "pixi.toml").read_bytes()]
    kept = TARGET / "fixtures" / folder.name
    plugin = kept / f"{hashlib.sha256(b''.join(parts)).hexdigest()[:16]}.wasm"
    if not plugin.exists():
        shutil.rmtree(kept, ignore_errors=True)
        kit("build", folder, "--output", plugin)
    return plugin


def check(plugin, *flags, status=0, **options):
    """Each rule's outcome, by name."""
    result = kit("check", plugin, "--json", *flags, status=None, **options)
    assert result.returncode in (0, 1), result.stderr
    checks = {check["name"]: check for check in json.loads(result.stdout)["checks"]}
    assert result.returncode == status, [c for c in checks.values() if c["status"] == "failed"]
    return checks


def cargo_test(folder):
    """Runs a Rust plugin's one test natively, in the profile whose dependencies are built."""
    result = subprocess.run(
        ["cargo", "test", "--release"],
        cwd=folder,
        env={**os.environ, "CARGO_TARGET_DIR": str(TARGET)},
        capture_output=True,
        text=True,
        timeout=540,
        check=False,
    )
    assert result.returncode == 0 and "1 passed" in result.stdout, result.stdout + result.stderr


def own_tests(folder, lang):
    """Runs a plugin's tests against the fake host, as its README says."""
    if lang == "rust":
        return cargo_test(folder)
    command = {"python": "pytest", "js": "node --test", "ts": "npm test --no-update-notifier"}[lang]
    # An author has neither this repository's packages nor the plugins of our own pytest.
    env = {**os.environ, "PYTHONPATH": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = subprocess.run(
        command.split(),
        cwd=folder,
        env=env,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    output = result.stdout + result.stderr
    assert result.returncode == 0 and re.search(r"[1-9] passed|pass [1-9]", output), output
