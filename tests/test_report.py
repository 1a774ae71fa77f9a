"""The page of the `report` tracker and of `roundpen report`, in headless Chromium."""

import json
import math
import os

import pytest
from chromium import browser
from components import kit
from harness import ROOT, Run, contents, finish, roundpen, wait_for
from journals import MARKUP, Journal, release, resumed_run, scalars_of, scribe, wait_until_held

pytestmark = pytest.mark.xdist_group("chromium")

PIXELS = "document.querySelector('canvas').toDataURL()"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    with browser(tmp_path_factory.mktemp("chromium")) as page:
        yield page


def operate(page, control, assignment):
    page.evaluate(
        f"{{ const c = document.getElementById('{control}'); c.{assignment}; c.oninput() }}"
    )


def hover(page, across, down):
    """The tooltip at a place on the first chart, given as fractions of its size."""
    page.evaluate("tip.hidden = true")
    page.move_pointer(*page.place("canvas", across, down))
    return wait_for(lambda: page.evaluate("tip.hidden ? '' : tip.innerText"))


def texts(page, selector):
    return page.evaluate(f"[...document.querySelectorAll('{selector}')].map((e) => e.innerText)")


def column(page, title):
    """The cells under one heading of the table of runs, from the top."""
    number = texts(page, "#runs th button").index(title) + 1
    return texts(page, f"#runs tbody td:nth-child({number})")


def sort_by(page, key):
    page.click(f"#runs button[data-key={json.dumps(key)}]")
    return column(page, "Run")


def write_page(kind, journal):
    """The page of one run, from the tracker or from the command."""
    if kind == "tracker":
        journal.replay("report", deadline=500)
        return journal.folder("report") / "report.html"
    kit("report", journal.save().out, cwd=journal.out)
    return journal.out / "report.html"


def named(folder, name, **config):
    journal = Journal(folder)
    journal.records[0]["name"] = name
    return journal.add("config", 0, values=config)


both_pages = pytest.mark.parametrize("kind", ["tracker", "command"])


@both_pages
def test_it_shows_every_kind_and_users_text_stays_text(page, tmp_path, kind):
    journal, _ = resumed_run(tmp_path, "report")
    name = "</script><img src=x onerror=alert(1)><!--"
    journal.rewind(journal.seq - 1).add("scalars", 6, values={name: 1e308, "__proto__": -5e-324})
    page.open(write_page(kind, journal.add("finish", 6, status="finished")))

    shown = dict(page.evaluate("runs[0].curves.map((c) => [c.name, c.points])"))
    for metric, points in scalars_of(journal.records).items():
        finite = [x for p in points if math.isfinite(float(p[1])) for x in p]
        del shown[metric][1::3]  # The seconds
        assert shown.pop(metric) == pytest.approx(finite, rel=1e-6)
    assert shown == {}
    text = page.evaluate("document.body.innerText")
    assert text.count(MARKUP) == 3, "the text, the table's cell and the setting"
    for words in (name, "finished", "optimizer.0.lr", "plots/all.bin", "(2 not finite)", "grad"):
        assert words in text
    images = "[...document.images].map((image) => [image.alt, image.naturalWidth])"
    assert page.evaluate(images) == [["val/picture", 4]]

    assert "train/loss, step 1: 1" in hover(page, 0.02, 0.5)
    linear = page.evaluate(PIXELS)
    operate(page, "log", "checked = true")
    assert page.evaluate(PIXELS) != linear
    operate(page, "filter", "value = 'grad'")
    assert page.evaluate("document.querySelectorAll('h3').length") == 1
    assert page.console() == []
    requests = [event["request"]["url"] for event in page.happened("Network.requestWillBeSent")]
    assert len([url for url in requests if not url.startswith("data:")]) == 1


@pytest.mark.parametrize("steps", [50_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_a_long_run_stays_small_and_keeps_its_spike(page, tmp_path, steps):
    journal, spike = Journal(tmp_path), steps // 2 + 1
    for step in range(1, steps + 1):
        loss = 50.0 if step == spike else 1 + math.sin(step) / 10
        journal.add("scalars", step, values={"train/loss": loss, "lr": 1 / step})
    file = write_page("tracker", journal.add("finish", steps, status="finished"))
    assert file.stat().st_size < 450_000
    page.open(file)
    assert hover(page, 0.528, 0.02) == f"train/loss, step {spike:,}: 50"
    operate(page, "smoothing", "value = 0.9")
    smooth = page.evaluate(PIXELS)
    operate(page, "smoothing", "value = 0")
    assert page.evaluate(PIXELS) != smooth
    assert page.console() == []


def test_it_is_refreshed_during_the_run(page, tmp_path):
    tracker = {"use": "report", "config": {"every_seconds": 0}}
    run = Run(tmp_path, tracker=tracker, hook=scribe(wait_after=[3]))
    file = run.out / "plugins/report/report.html"
    with run.start() as process:
        wait_until_held(run, 3)
        wait_for(lambda: file.exists() and '"step":3' in file.read_text())
        page.open(file)
        assert page.evaluate("document.querySelector('.status').innerText") == "running"
        release(run, 3)
        finish(process)
    while len(page.happened("Page.loadEventFired")) < 2:
        page.receive()
    page.open(file)
    assert page.evaluate("[runs[0].status, runs[0].timeline.step]") == ["finished", 8]
    assert page.console() == []


@both_pages
def test_the_x_axis_is_steps_epochs_or_time_with_zoom_and_a_mark_for_a_resume(page, tmp_path, kind):
    # 25 steps an epoch and a second a step, with a day's pause before the resume at step 50.
    journal = Journal(tmp_path)
    began = journal.records[0]["time"]
    for step in range(1, 101):
        at = {"epoch": (step - 1) // 25, "time": began + step + 86_400 * (step > 50)}
        journal.add("scalars", step, values={"loss": 1 / step}, **at)
        if step == 50:
            journal.add("rewind", 50, kept_seq=journal.seq, epoch=2, time=began + 50 + 86_400)
    page.open(write_page(kind, journal.add("finish", 100, status="finished", **at)))
    assert "100.0 s · resumed at step 50" in page.evaluate("document.body.innerText")

    for axis, first, resume, last in [
        ("epoch", "epoch 0.04, ", "epoch 2, ", "epoch 4, "),
        ("time", "1.00 s, ", "50.0 s, ", "100.0 s, "),
        ("step", "", "", ""),
    ]:
        page.click(f"#axis-{axis}")
        assert hover(page, 0.01, 0.1) == f"loss, {first}step 1: 1"
        assert hover(page, 0.99, 0.9) == f"loss, {last}step 100: 0.01"
        assert f"sample resumed at {resume}step 50" in hover(page, 0.528, 0.9)
    marked = page.evaluate(PIXELS)
    page.evaluate("runs[0].timeline.resumes = []; redraw()")
    whole = page.evaluate(PIXELS)
    assert whole != marked

    def steps_in_view():
        tips = [hover(page, across, 0.5) for across in (0.01, 0.99)]
        return [int(tip.split("step ")[1].split(":")[0]) for tip in tips]

    page.drag(page.place("canvas", 0.528), page.place("canvas", 0.753))
    assert steps_in_view() == pytest.approx([50, 75], abs=2)
    wait_for(lambda: "zoom" in page.evaluate("location.hash"))
    page.reload()
    assert steps_in_view() == pytest.approx([50, 75], abs=2)
    page.click("canvas", times=2)
    assert steps_in_view() == [1, 100]
    page.drag(page.place("canvas", 0.5, 0.5), page.place("canvas", 0.5, 0.95))
    assert page.evaluate("view.heights[0][1]") == pytest.approx([0.01, 0.48], abs=0.05)
    page.click("#reset")
    assert page.evaluate("view.heights") == [] and page.console() == []


def test_real_runs_are_laid_over_each_other_in_a_sortable_table(page, tmp_path):
    outs, accuracies = [], {}
    for lr in (0.01, 0.1, 0.00002):
        run = Run(tmp_path / str(lr), optimizer={"lr": lr}, trainer={"max_epochs": 1})
        run.train()
        if lr == 0.1:
            run.train("--resume", "--set", "trainer.max_epochs=2")
        outs.append(run.out)
        accuracies[f"{lr}/out"] = (max(run.values("val/acc")), min(run.values("val/loss")))
    outs.append(ROOT / "tests/fixtures/0.1.0/out")
    before = [contents(out) for out in outs]
    roundpen("report", *outs, outs[0], "--output", tmp_path / "pages/runs.html")
    assert [contents(out) for out in outs] == before
    page.open(tmp_path / "pages/runs.html")

    assert column(page, "Run") == [*accuracies, "fixture"]
    assert column(page, "Resumes") == ["0", "1", "0", "0"]
    assert column(page, "trainer.max_epochs") == ["1", "2", "1", "–"]
    assert not {"out", "data.batch_size", "lr"} & set(texts(page, "#runs th button"))
    best = zip(*(map(float, column(page, name)) for name in ("val/acc", "val/loss")), strict=True)
    for shown, expected in zip(best, [*accuracies.values(), (0.6, 0.987007)], strict=True):
        assert shown == pytest.approx(expected, rel=1e-4)
    by_lr = ["2e-05/out", "0.01/out", "fixture", "0.1/out"]
    assert sort_by(page, "setting:optimizer.0.lr") == by_lr
    assert sort_by(page, "setting:optimizer.0.lr")[::3] == ["0.1/out", "2e-05/out"]
    assert sort_by(page, "metric:val/loss")[0] == min(accuracies, key=lambda n: accuracies[n][1])
    assert page.evaluate("document.querySelector('td.best').closest('tr').rowIndex") == 2

    assert hover(page, 0.02, 0.5).count("step 1:") == 4
    everything = page.evaluate(PIXELS)
    page.click("#runs tbody input")
    assert hover(page, 0.02, 0.5).count("step 1:") == 3 and page.evaluate(PIXELS) != everything
    assert page.console() == []


def test_a_comparison_of_bare_unfinished_journals_keeps_text_as_text(page, tmp_path):
    hook = [{"config": {"monitor": "margin", "mode": "max"}}]
    for number, name in enumerate([MARKUP, "__proto__", "empty"]):
        config = {MARKUP: MARKUP * number, "seed": 2**63 + number, "hook": hook}
        journal = named(tmp_path / str(number), name, **config)
        for step in range(1, 4) if name != "empty" else []:
            values = {"margin": step % 3, "eval_bleu": step % 3, MARKUP: step, "val/x": "NaN"}
            journal.add("scalars", step, values=values)
        journal.add_image(3, MARKUP).add("text", 3, name="private", text="a", tracker="csv").save()
        with open(journal.out / "journal.jsonl", "a") as file:
            file.write('{"seq": 99, "kind": "sca')
    (tmp_path / "2/plugins.json").write_text(
        json.dumps(
            [
                {
                    "name": "p",
                    "kind": "hook",
                    "use": "p",
                    "version": MARKUP,
                    "sha256": "ab",
                    "since": 0,
                }
            ]
        )
    )
    assert kit("report", *sorted(tmp_path.iterdir()), cwd=tmp_path).stderr == ""
    page.open(tmp_path / "report.html")

    assert page.evaluate("runs.map((run) => run.name)") == [MARKUP, "__proto__", "empty"]
    assert column(page, "Status") == ["unfinished"] * 3
    assert column(page, "seed") == [str(2**63 + number) for number in range(3)]
    assert column(page, "plugins.p.sha256") == ["–", "–", "ab"]
    assert column(page, "margin") == column(page, "eval_bleu") == ["2", "2", "–"]
    assert column(page, "val/x") == ["NaN", "NaN", "–"]
    page.evaluate(
        "{ const s = document.querySelector('[aria-label$=margin]'); s.value = 'last'; s.onchange() }"
    )
    assert column(page, "margin") == ["0", "0", "–"]
    assert (
        sort_by(page, "setting:seed")[0].startswith("=1+1")
        and sort_by(page, "setting:seed")[0] == "empty"
    )
    for control in ("#all-metrics", "#axis-epoch", "#log", "#axis-time", ".enlarge"):
        page.click(control)
    hover(page, 0.5, 0.5)
    assert "private" not in page.evaluate("document.body.innerText")
    assert page.evaluate("[...document.images].map((image) => image.alt)") == [MARKUP] * 3
    assert page.evaluate("document.scripts.length") == 2 and page.console() == []


def test_the_command_warns_of_damage_and_reads_nothing_outside_the_run(tmp_path):
    journal = Journal(tmp_path / "run")
    (tmp_path / "outside").write_text("not the run's")
    (journal.out / "media/link").symlink_to(tmp_path / "outside")
    os.mkfifo(journal.out / "media/pipe")
    for file in ("../outside", str(tmp_path / "outside"), "media/link", "media/pipe"):
        journal.add("image", 1, name="a", width=1, height=1, channels=1, file=file)
    journal.add("scalars", 1, values="damaged").add("scalars", 2, values={"after": 1}).save()
    result = kit("report", journal.out, "--output", "-")
    assert '"panels":[]' in result.stdout and '"name":"after"' in result.stdout
    assert "not in the run folder: 4" in result.stderr and "lines that are damaged" in result.stderr


def test_the_command_refuses_what_is_no_run_and_overwrites_only_pages(tmp_path):
    out = Journal(tmp_path / "runs/a").save().out
    (tmp_path / "empty").mkdir()
    before = contents(tmp_path)
    for arguments, words in [
        ([out, "missing"], "cannot read the run folder missing"),
        (["empty"], "empty has no journal.jsonl"),
        (["runs"], "give them as runs/*"),
        ([out / "journal.jsonl"], "is a file"),
        ([out, "--output", out / "journal.jsonl"], "exists and is no HTML page"),
        ([out, "--output", "empty"], "is no plain file"),
    ]:
        assert words in kit("report", *arguments, cwd=tmp_path, status=2).stderr
    assert contents(tmp_path) == before
    for _ in range(2):
        result = kit("report", *out.parent.iterdir(), "--output", out.parent / "all.html")
        assert result.stdout.endswith("all.html, with 1 run\n")
