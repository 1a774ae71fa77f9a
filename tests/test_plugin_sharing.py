"""Plugins that are fetched from an address, their versions, and what a run records of them."""

import base64
import hashlib
import json
import sys
import time
from contextlib import ExitStack

import pytest
from components import component, kit
from harness import ROOT, Run, contents, finish, roundpen, started
from journals import Journal
from registries import DIRECT, Certificate, oras, registry, server, token_service
from scaffolds import build, scaffold

WRONG = "0" * 64


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def with_version(wasm, version):
    """The component with the custom section that `wasm-tools metadata add --version` writes."""
    content = b"\x07version" + version.encode()
    return wasm + bytes([0, len(content)]) + content


@pytest.fixture(scope="module")
def wasm():
    """The release's CSV tracker, which has no version of its own."""
    return (ROOT / "tests/fixtures/0.1.0/tracker.wasm").read_bytes()


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return Certificate(tmp_path_factory.mktemp("certificate"))


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    return tmp_path_factory.mktemp("compiled")


@pytest.fixture
def env(tmp_path, certificate, compiled):
    """Nothing is downloaded yet. Compiled code is shared, which saves time."""
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/plugins").symlink_to(compiled)
    cache = {"ROUNDPEN_CACHE": str(tmp_path / "cache")}
    return {**DIRECT, **cache, "SSL_CERT_FILE": str(certificate.file)}


@pytest.fixture
def serve(certificate):
    with ExitStack() as stack:
        yield lambda answer, tls=certificate: stack.enter_context(server(answer, tls))


def inspect(address, env, *flags):
    return json.loads(kit("inspect", address, "--json", *flags, env=env).stdout)


def refusal(address, env, pin, *flags):
    return kit("inspect", address, "--sha256", pin, *flags, env=env, status=2).stderr


def used(out):
    return json.loads((out / "plugins.json").read_text())


def test_a_run_fetches_once_for_all_ranks_and_then_works_offline(tmp_path, env, certificate, wasm):
    wasm = with_version(wasm, "1.2.0")
    with server(lambda request: request.send(wasm), certificate) as site:
        address = f"{site.origin}/v1/poster.wasm"
        tracker = {"use": f"{address}?token=s3cret&raw=1", "sha256": sha256(wasm).upper()}
        run = Run(tmp_path, trainer={"ranks": 2}, tracker=tracker, hook={"use": "spike-guard"})
        printed = run.train(env=env).stderr
    assert site.seen == [("/v1/poster.wasm?token=s3cret&raw=1", None)]
    assert "train/loss" in (run.out / "plugins/poster/metrics.csv").read_text()
    hook, tracker = used(run.out)
    assert abs(tracker.pop("since") - time.time()) < 600
    expected = {"name": "poster", "kind": "tracker", "use": address, "version": "1.2.0"}
    assert tracker == {**expected, "sha256": sha256(wasm)}
    bundled = inspect("spike-guard", env)
    assert (hook["sha256"], hook["version"]) == (bundled["sha256"], kit("-V").stdout.split()[1])

    assert "fetching" not in run.train("--out", tmp_path / "offline", env=env).stderr
    # The run folder has the address without its token, so the server is asked, in vain.
    printed += roundpen("replay", run.out, "--tracker", "poster", "--fresh", env=env).stderr
    assert "an earlier download" in printed and len(used(run.out)) == 2
    stored = [*contents(run.out).values(), printed.encode()]
    assert not any(b"s3cret" in content for content in stored)


def test_processes_that_start_together_share_one_download(env, serve, wasm):
    def slowly(request):
        time.sleep(1)
        request.send(wasm)

    site = serve(slowly)
    command = ("plugin", "inspect", f"{site.origin}/a.wasm", "--sha256", sha256(wasm))
    with ExitStack() as stack:
        for process in [stack.enter_context(started(*command, env=env)) for _ in range(3)]:
            finish(process)
    assert len(site.seen) == 1


def test_a_wrong_hash_is_refused_and_nothing_is_kept(tmp_path, env, serve, wasm):
    site = serve(lambda request: request.send(wasm))
    run = Run(tmp_path, tracker={"use": f"{site.origin}/a.wasm", "sha256": WRONG})
    printed = run.train(env=env, status=2).stderr
    assert all(words in printed for words in ('tracker "a"', sha256(wasm), f"pinned to {WRONG}"))
    assert not run.out.exists() and not list((tmp_path / "cache/downloads").glob("*.wasm"))


def test_a_new_address_with_the_old_pin_is_refused_and_a_damaged_copy_replaced(
    tmp_path, env, serve, wasm
):
    files = {"/1.wasm": wasm, "/2.wasm": with_version(wasm, "2")}
    site = serve(lambda request: request.send(files[request.path]))
    assert inspect(f"{site.origin}/1.wasm", env)["sha256"] == sha256(wasm)
    assert sha256(files["/2.wasm"]) in refusal(f"{site.origin}/2.wasm", env, sha256(wasm))

    [copy] = (tmp_path / "cache/downloads").glob("*.wasm")
    copy.write_bytes(files["/2.wasm"])
    assert inspect(f"{site.origin}/1.wasm", env, "--sha256", sha256(wasm))["version"] is None
    assert copy.read_bytes() == wasm and len(site.seen) == 3


def test_a_login_is_sent_to_its_own_server_and_not_shown(env, serve, wasm):
    storage = serve(lambda request: request.send(wasm))
    site = serve(lambda request: request.send(status=302, location=f"{storage.origin}/blob"))
    address = f"{site.origin}/a.wasm"
    assert inspect(address.replace("//", "//me:p%40ss@"), env)["plugin"] == address
    assert site.seen == [("/a.wasm", "Basic " + base64.b64encode(b"me:p@ss").decode())]
    assert storage.seen == [("/blob", None)]


def test_without_a_cache_that_can_be_written_a_temporary_folder_serves(tmp_path, env, serve, wasm):
    site = serve(lambda request: request.send(wasm))
    (tmp_path / "cache/downloads").touch()
    for _ in range(2):
        inspect(f"{site.origin}/a.wasm", {**env, "TMPDIR": str(tmp_path)}, "--sha256", sha256(wasm))
    assert len(site.seen) == 1


def test_an_address_needs_a_pin_and_https_before_anything_is_sent(tmp_path, env, serve, wasm):
    site, plain = serve(lambda request: request.send(wasm)), serve(None, tls=None)
    address = f"{site.origin}/a.wasm"
    journal = Journal(tmp_path / "replayed")
    for printed in (
        Run(tmp_path, tracker={"use": address}).train(env=env, status=2).stderr,
        kit("check", address, env=env, status=2).stderr,
        journal.replay(address, env=env, status=2).stderr,
    ):
        assert (
            f"sha256 is needed for a plugin that is fetched; `roundpen plugin inspect {address}`"
            in printed
        )
    assert "must begin with https:// or oci://" in refusal(plain.origin, env, sha256(wasm))
    assert site.seen == plain.seen == []


def test_check_replay_and_python_take_an_address(tmp_path, env, serve, wasm):
    site = serve(lambda request: request.send(wasm))
    address, pin = f"{site.origin}/rows.wasm", ("--sha256", sha256(wasm))
    kit("check", address, *pin, "--only", "configure", env=env)
    journal = Journal(tmp_path / "replayed").add("scalars", 1, values={"loss": 0.25})
    journal.replay(address, *pin, env=env)
    assert "0.25" in (journal.folder("rows") / "metrics.csv").read_text()

    script = f"""
import roundpen, torch
trackers = [{{"use": {address!r}, "sha256": {sha256(wasm)!r}}}]
class Model(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).square().mean()
settings = {{"out": "fitted", "trainer": {{"max_epochs": 1, "device": "cpu"}}, "tracker": trackers}}
roundpen.Trainer(settings).fit(Model(2, 1), [{{"x": torch.ones(2)}}] * 4)
"""
    roundpen("-c", script, program=(sys.executable,), cwd=tmp_path, env=env)
    assert len(site.seen) == 1
    for out in (journal.out, tmp_path / "fitted"):
        assert [(p["use"], p["sha256"]) for p in used(out)] == [(address, sha256(wasm))]


def test_redirects_are_followed_and_a_busy_or_broken_answer_is_asked_again(env, serve, wasm):
    answers = iter(
        [{"status": 503}, {"content": wasm[:99], "content_length": len(wasm)}, {"content": wasm}]
    )
    storage = serve(lambda request: request.send(**next(answers)))
    site = serve(lambda request: request.send(status=302, location=f"{storage.origin}/blob"))
    assert inspect(f"{site.origin}/a.wasm", env)["sha256"] == sha256(wasm)
    assert len(storage.seen) == 3


def test_each_failure_to_fetch_names_its_cause(tmp_path, env, serve, wasm):
    plain = serve(None, tls=None)

    def misbehave(request):
        answers = {
            "/missing": {"status": 404},
            "/private": {"status": 403},
            "/page": {"content": b"\n<!DOCTYPE html>"},
            "/loop": {"status": 307, "location": "/loop"},
            "/plain": {"status": 302, "location": plain.origin},
            "/huge": {"content_length": 1 << 40},
            "/stalls": {"content": b"\0asm", "content_length": 1000},
        }
        request.send(**answers[request.path])
        request.server.ended.wait(60 if request.path == "/stalls" else 0)

    site, stranger = serve(misbehave), serve(None, tls=Certificate(tmp_path))
    with server(None) as gone:
        pass
    for address, words in [
        (f"{site.origin}/missing", "404 Not Found; check the address"),
        (f"{site.origin}/private", "if the plugin is private"),
        (f"{site.origin}/page", "looks like a web page"),
        (f"{site.origin}/loop", "redirected more than 10 times"),
        (f"{site.origin}/plain", "over HTTPS alone"),
        (f"{site.origin}/huge", "sends more than 512"),
        (f"{stranger.origin}/a.wasm", "set SSL_CERT_FILE"),
        (f"oci://127.0.0.1:{stranger.server_port}/a:1", "set SSL_CERT_FILE"),
        (f"oci://127.0.0.1:{site.server_port}", "no OCI reference"),
        (f"https://127.0.0.1:{gone.server_port}/a.wasm", "cannot reach"),
    ]:
        printed = refusal(address, env, sha256(wasm))
        assert address in printed and words in printed, printed
    assert "raise limits.fetch" in refusal(
        f"{site.origin}/stalls", env, WRONG, "--limit", "fetch=1s"
    )
    assert plain.seen == []


def test_a_plugin_is_pulled_from_a_real_registry(tmp_path, env, wasm):
    first, second = with_version(wasm, "1.2.0"), with_version(wasm, "2.0.0")
    (tmp_path / "README.md").write_text("A tracker.")
    with registry(tmp_path) as host:

        def push(tag, content, *files):
            (tmp_path / "poster.wasm").write_bytes(content)
            command = ("push", "--plain-http", f"{host}/me/poster:{tag}", "--format", "json")
            return json.loads(oras(*command, *files, cwd=tmp_path))["digest"]

        digest = push("1.2.0", first, "poster.wasm:application/wasm")
        push("latest", second, "README.md", "poster.wasm")
        push("docs", second, "README.md")
        name = f"oci://{host}/me/poster"
        run = Run(tmp_path, tracker={"use": f"{name}:1.2.0", "sha256": sha256(first)})
        run.train(env=env)
        assert inspect(f"{name}@{digest}", env)["version"] == "1.2.0"
        assert inspect(name, env)["version"] == "2.0.0"
        manifest = oras(
            "manifest",
            "fetch",
            "--plain-http",
            "--descriptor",
            f"{host}/me/poster:1.2.0",
            cwd=tmp_path,
        )
        index = {"schemaVersion": 2, "mediaType": "application/vnd.oci.image.index.v1+json"}
        (tmp_path / "index.json").write_text(
            json.dumps({**index, "manifests": [json.loads(manifest)]})
        )
        oras(
            "manifest",
            "push",
            "--plain-http",
            f"{host}/me/poster:index",
            "index.json",
            cwd=tmp_path,
        )
        assert inspect(f"{name}:index", env)["version"] == "1.2.0"
        for reference, pin, words in [
            (
                f"{name}:1.2.0",
                WRONG,
                f"has the sha256 {sha256(first)}, but it is pinned to {WRONG}",
            ),
            (f"{name}:latest", sha256(first), f"has the sha256 {sha256(second)}"),
            (f"{name}:1.2.0", digest.removeprefix("sha256:"), "the digest of the manifest"),
            (f"{name}:9", WRONG, "404 Not Found"),
            (f"{name}:docs", WRONG, "none of its layers is a .wasm file"),
        ]:
            assert words in refusal(reference, env, pin)
    run.train("--out", tmp_path / "offline", env=env)
    assert (tmp_path / "offline/plugins/poster/metrics.csv").exists()
    assert [(p["use"], p["version"]) for p in used(run.out)] == [(f"{name}:1.2.0", "1.2.0")]


def test_a_public_registry_gives_a_token_and_redirects_to_its_storage(
    tmp_path, env, serve, certificate, wasm
):
    (tmp_path / "a.wasm").write_bytes(wasm)
    tokens = serve(token_service(certificate, lambda name: name == "private"))
    storage = serve(
        lambda request: request.send((tmp_path / f"storage{request.path}").read_bytes())
    )
    token = {"realm": f"{tokens.origin}/token", "service": "test", "issuer": "test"}
    auth = {"token": {**token, "rootcertbundle": str(certificate.file)}}
    with registry(tmp_path, certificate, auth=auth) as host:
        for name in ("public", "private"):
            oras("push", "--ca-file", certificate.file, f"{host}/{name}:1", "a.wasm", cwd=tmp_path)

    redirect = {"storage": [{"name": "redirect", "options": {"baseurl": storage.origin}}]}
    with registry(tmp_path, certificate, auth=auth, middleware=redirect) as host:
        tokens.seen.clear()
        assert "if the plugin is private" in refusal(f"oci://{host}/private:1", env, sha256(wasm))
        assert inspect(f"oci://{host}/public:1", env, "--sha256", sha256(wasm))["kind"] == "tracker"
    assert tokens.seen[1:] == [("/token?service=test&scope=repository%3Apublic%3Apull", None)]
    [(path, authorization)] = storage.seen
    assert sha256(wasm) in path and authorization is None


def test_a_resume_with_another_build_records_both(tmp_path, env, wasm):
    run = Run(tmp_path, trainer={"max_epochs": 1}, tracker={"use": "mine.wasm"})
    builds = [wasm, wasm, with_version(wasm, "2.0.0")]
    for epochs, content in enumerate(builds, 1):
        (tmp_path / "mine.wasm").write_bytes(content)
        printed = run.train("--resume", "--set", f"trainer.max_epochs={epochs}", env=env).stderr
        assert ("has changed" in printed) == (epochs == 3)
    expected = [(None, sha256(wasm)), ("2.0.0", sha256(builds[2]))]
    assert [(plugin["version"], plugin["sha256"]) for plugin in used(run.out)] == expected


def test_a_crate_may_take_its_version_from_its_workspace():
    assert "version        0.1.0\n" in kit("inspect", component("scribe")).stdout


@pytest.mark.parametrize(
    ("lang", "manifest"),
    [
        ("rust", "Cargo.toml"),
        pytest.param("python", "pyproject.toml", marks=pytest.mark.slow),
        pytest.param("js", "package.json", marks=pytest.mark.slow),
    ],
)
def test_build_writes_the_version_of_the_manifest_into_the_file(tmp_path, lang, manifest):
    folder = scaffold(tmp_path, "scheduler", lang)
    text = (folder / manifest).read_text()
    (folder / manifest).write_text(text.replace('"0.1.0"', '"3.1.4+pi"', 1))
    assert inspect(build(folder), {})["version"] == "3.1.4+pi"
