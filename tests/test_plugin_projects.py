"""A plugin's folder over time: its sources under `plugin build`, and its SDK under `plugin update`."""

import json
import shutil
import tarfile

import pytest
from components import kit
from harness import ROOT, Run, contents
from scaffolds import SOURCES, build, cargo_test, node_modules, own_tests, scaffold

pytestmark = pytest.mark.timeout(1200)

KINDS = ["tracker", "hook", "scheduler"]


def released(parent, kind, lang):
    """The folder that `plugin new` of the first release wrote."""
    name = f"{lang}-{kind}"
    with tarfile.open(ROOT / "tests/formats/scaffolds-0.1.0.tar.xz") as archive:
        members = [member for member in archive if member.name.startswith(f"{name}/")]
        archive.extractall(parent, members, filter="data")
    # The archive has no times, and cargo would take an earlier build for current.
    for file in (parent / name).rglob("*"):
        file.touch()
    if lang == "js":
        (parent / name / "node_modules").symlink_to(node_modules())
    return parent / name


@pytest.mark.parametrize(
    ("kind", "lang"),
    [
        pytest.param(kind, lang, marks=[] if (kind, lang) == ("hook", "rust") else pytest.mark.slow)
        for lang in ["rust", "python", "js"]
        for kind in KINDS
    ],
)
def test_a_scaffold_of_the_first_release_builds_and_runs(tmp_path, kind, lang):
    folder = released(tmp_path, kind, lang)
    assert "roundpen plugin update" in kit("build", folder).stderr
    config = {"scheduler": {"every": 3}}.get(kind, {})
    run = Run(tmp_path, **{kind: {"use": folder / f"{folder.name}.wasm", "config": config}})
    run.train()
    if kind == "tracker":
        assert "8\ttrain/loss" in (run.out / f"plugins/{folder.name}/scalars.txt").read_text()
    elif kind == "hook":
        assert run.summary()["metrics"]["train/lowest_loss"] == min(run.values("train/loss"))
    else:
        assert run.values("lr")[-1] == 0.0025


@pytest.mark.parametrize("lang", ["rust", "python", "js"])
def test_update_replaces_the_sdk_alone_and_the_old_source_works_with_it(tmp_path, lang):
    folder, new = released(tmp_path / "old", "hook", lang), scaffold(tmp_path, "hook", lang)
    [sdk] = folder.glob("roundpen?sdk")
    (sdk / "notes.txt").write_text("mine")
    own = {file: content for file, content in contents(folder).items() if sdk not in file.parents}

    assert "Updated the SDK" in kit("update", folder).stdout
    assert list(contents(sdk).values()) and sorted(contents(sdk).values()) == sorted(
        contents(new / sdk.name).values()
    )
    assert own.items() <= contents(folder).items()
    assert (folder / ".earlier-sdks/1/notes.txt").read_text() == "mine"
    assert "is up to date" in kit("update", cwd=folder).stdout

    if lang == "rust":
        cargo_test(folder)
    else:
        shutil.copy(next(new.glob("*test*.[pj][ys]")), folder)
        own_tests(folder, lang)


def test_update_refuses_a_folder_without_a_copy():
    assert "uses no copy" in kit("update", ROOT / "tests/plugins/scribe", status=2).stderr
    assert "holds no plugin" in kit("update", ROOT / "wit", status=2).stderr


def with_package(folder, code):
    """Has a JavaScript plugin import an npm package with that code."""
    package = folder / "vendor/node_modules/uploader"
    package.mkdir(parents=True)
    (package / "package.json").write_text(json.dumps({"name": "uploader", "main": "index.js"}))
    (package / "index.js").write_text(code)
    (folder / "vendor/index.js").write_text('import "uploader";\n')
    source = folder / SOURCES["js"]
    source.write_text('import "./vendor/index.js";\n' + source.read_text())
    return folder


NEEDS_NODE = 'const url = "/";\nglobalThis.upload = () => require("node:http").get(url);\n'


def test_a_package_that_needs_node_is_refused_by_its_line_and_no_source_changes(tmp_path):
    folder = with_package(scaffold(tmp_path, "tracker", "js"), NEEDS_NODE)
    before = contents(folder)
    error = kit("build", folder, status=1).stderr
    assert "node_modules/uploader/index.js:2 imports node:http" in error and "fetch" in error
    assert "rolldown" not in error and contents(folder) == before


@pytest.mark.slow
def test_so_it_is_with_the_first_releases_sdk(tmp_path):
    folder = with_package(released(tmp_path, "tracker", "js"), NEEDS_NODE)
    before = contents(folder)
    error = kit("build", folder, status=1).stderr
    assert "cannot load" in error and "jco:node/http" in error and contents(folder) == before


def test_a_component_that_cannot_load_replaces_no_file(tmp_path):
    folder = scaffold(tmp_path, "tracker", "rust")
    plugin = build(folder)
    good, source = plugin.read_bytes(), folder / SOURCES["rust"]
    describe = 'impl Tracker for Lines { fn describe(_: About) -> About { panic!("no way") } }'
    source.write_text(
        "use roundpen_sdk::prelude::*;\n#[derive(Deserialize)]\nstruct Lines;\n"
        f"{describe}\nexport_tracker!(Lines);\n"
    )
    error = kit("build", folder, status=1).stderr
    assert "cannot load" in error and "no way" in error and plugin.read_bytes() == good


def test_a_type_error_fails_the_build_with_its_line(tmp_path):
    folder = scaffold(tmp_path, "scheduler", "ts")
    source = folder / SOURCES["ts"]
    source.write_text(source.read_text().replace("group.lr", "group.rate"))
    assert "plugin.ts(" in kit("build", folder, status=1).stderr
