"""The report, in headless Chromium."""

import math

import pytest
from chromium import browser
from harness import Run, finish, wait_for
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
    box = page.evaluate("document.querySelector('canvas').getBoundingClientRect().toJSON()")
    page.move_pointer(box["x"] + box["width"] * across, box["y"] + box["height"] * down)
    return wait_for(lambda: page.evaluate("tip.hidden ? '' : tip.innerText"))


def test_it_shows_every_kind_and_users_text_stays_text(page, tmp_path):
    journal, _ = resumed_run(tmp_path, "report")
    name = "</script><img src=x onerror=alert(1)><!--"
    journal.rewind(journal.seq - 1).add("scalars", 6, values={name: 1e308, "__proto__": -5e-324})
    journal.add("finish", 6, status="finished").replay("report")
    page.open(journal.folder("report") / "report.html")

    shown = {curve["name"]: curve["points"] for curve in page.evaluate("curves")}
    for metric, points in scalars_of(journal.records).items():
        finite = [x for p in points if math.isfinite(float(p[1])) for x in p]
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
    journal.add("finish", steps, status="finished").replay("report", deadline=500)
    file = journal.folder("report") / "report.html"
    assert file.stat().st_size < 400_000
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
    assert page.evaluate("[run.status, run.last.step]") == ["finished", 8]
    assert page.console() == []
