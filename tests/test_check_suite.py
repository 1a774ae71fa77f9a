"""`plugin check` passes correct plugins of many styles, and fails careless ones.

Each is one of three components in tests/plugins, with the settings that follow its name.
"""

import json

import pytest
from components import component
from scaffolds import check

# A service that gives out ids, and finds a run by its tag.
SEARCH_API = [
    {"path": "/search", "if_saved": "{{body.tag}}", "answer": {"runs": [{"id": "{{item}}"}]}},
    {"path": "/search", "answer": {"runs": []}},
    {"path": "/runs", "answer": {"id": "{{id}}"}, "save": {"{{body.tag}}": "{{id}}"}},
]

# The rules that read a tracker's output. The others are in test_plugin_check.py.
OUTPUT_RULES = """records values late-metrics non-finite state rewind failed-run server-down unreachable
    lost-answer one-run ranks unicode""".split()  # noqa: SIM905
# The ones among them that cannot be verified if the output has no readable value.
NEED_VALUES = set(OUTPUT_RULES[:7])

# Each correct plugin, with the rules that the check must say it could not verify.
CORRECT = {
    "file layout=lines": set(),
    "file layout=lines method=helper keeps=training": set(),
    "file layout=jsonl method=replay": set(),
    "file layout=markdown": set(),
    "file layout=by-metric method=helper": set(),
    "file layout=by-step": set(),
    "file layout=binary": set(),
    "file layout=gzip": set(),
    "file layout=wide-csv": set(),
    "file layout=columns": set(),
    "file layout=summary": set(),
    "file layout=mean": set(),
    "file layout=lines keeps=every-tenth-step": set(),
    "file layout=wide-csv keeps=every-third-record": set(),
    "file layout=scrambled": NEED_VALUES,
    "service": set(),
    "service api=gzip naming=server": set(),
    "service api=offsets naming=random": set(),
    "service api=hashed-ids naming=search": set(),
    "service api=key-for-each-record": set(),
    "service api=put naming=server-by-key": set(),
    "service api=form": set(),
    "service api=binary": set(),
    "service keeps=every-tenth-step": set(),
    "service api=latest": set(),
    "service api=summary": set(),
    "service api=notice": NEED_VALUES | {"server-down", "unreachable", "lost-answer", "one-run"},
    "service api=chat keeps=validation": {"state", "rewind", "server-down", "lost-answer"},
    "service fault=drops-nan-aloud": set(),
    "service fault=ignores-rewind rewind=false": set(),
    "service api=anonymous deduplicate=true": set(),
    "service fault=drops-nan non_finite=false": set(),
    "hook": set(),
    "hook each_rank=true": set(),
    "hook timed=true": set(),
}

# Each careless plugin, with a rule that must fail, and words of its finding and of its advice.
CARELESS = {
    "file layout=lines fault=no-cut": ("state", "2 times in log.txt", "output.append"),
    "file layout=jsonl fault=no-cut": ("state", "more often than", "output.append"),
    "file layout=gzip fault=no-cut": ("state", "2 times in log.gz", "output.append"),
    "file layout=binary fault=no-cut": ("state", "2 times in log.bin", "output.append"),
    "file layout=scrambled fault=no-cut": ("state", "bytes, where", "output.append"),
    "file layout=lines fault=no-cut-of-texts": ("state", "times in texts.txt", "output.append"),
    "file keeps=every-tenth-step fault=no-cut": ("state", "more often than", "output.append"),
    "file fault=no-cut rewind=false": ("state", "more often than", "output.append"),
    "file fault=empties-at-start": ("state", "step 400: train/loss", "do not empty"),
    "file layout=scrambled fault=empties-at-start": ("state", "bytes, where", "do not empty"),
    "file fault=buffer-outside-state": ("state", "files lack", "save all that it holds"),
    "file layout=summary fault=no-state": ("state", "files lack", "save all that it holds"),
    "file layout=mean fault=no-state": ("state", "is missing", "sums in the saved state"),
    "file fault=ignores-rewind": ("rewind", "made void", "output.rewind"),
    "file layout=by-step fault=ignores-rewind": ("rewind", "made void", "output.rewind"),
    "file layout=gzip fault=ignores-rewind": ("rewind", "made void", "output.rewind"),
    "file layout=scrambled fault=ignores-rewind": ("rewind", "depend on", "output.rewind"),
    "file layout=summary fault=ignores-rewind": ("rewind", "made void", "request_replay"),
    "file layout=mean fault=ignores-rewind": ("rewind", "depend on", "request_replay"),
    "file layout=columns fault=rewinds-by-step": ("rewind", "430: train/loss_epoch", "own step"),
    "file layout=wide-csv fault=rewinds-too-far": ("rewind", "step 430: val/loss", "no others"),
    "file layout=columns fault=rewind-forgets-all": ("rewind", "files lack", "no others"),
    "file fault=replay-without-reset": ("rewind", "made void", "anew"),
    "file fault=drops-nan": ("non-finite", "with the value NaN", "as strings"),
    "file layout=wide-csv fault=drops-nan": ("non-finite", "lack the values", "as strings"),
    "file layout=binary fault=drops-infinity": ("non-finite", "with the value inf", "as strings"),
    "file layout=jsonl fault=nan-as-zero": ("non-finite", "a finite number", "as strings"),
    "file fault=drops-record-with-nan": ("non-finite", "train/acc", "keep the others"),
    "file fault=drops-zero": ("values", "the value 0", "Tell 0"),
    "file fault=drops-negative": ("values", "negative", "as it is"),
    "file fault=two-decimals": ("values", "below 1", "decimals"),
    "file fault=whole-numbers": ("values", "below 1", "decimals"),
    "file layout=wide-csv fault=first-names": ("late-metrics", "aux/entropy", "add a column"),
    "file layout=wide-csv fault=fixed-header": ("late-metrics", "not its name", "add a column"),
    "file layout=wide-csv fault=no-empty-cells": ("late-metrics", "column", "add a column"),
    "file fault=one-record-a-step": ("late-metrics", "val/loss", "second record"),
    "file fault=counts-steps": ("records", "without their steps", "at.step"),
    "file layout=binary fault=counts-steps": ("records", "without their steps", "at.step"),
    "file layout=by-step fault=step-plus-one": ("records", "without their steps", "at.step"),
    "file layout=jsonl fault=previous-step": ("records", "without their steps", "at.step"),
    "file fault=never-clears": ("records", "with each batch", "Forget"),
    "file fault=keeps-last-buffer": ("records", "files lack", "in close"),
    "file fault=thousand-a-batch": ("records", "in a long run", "however many"),
    "file fault=only-when-finished": ("failed-run", "status failed", "every status"),
    "file fault=first-hundred-keys": ("many-keys", "lack 19800 values", "Split"),
    "file fault=ascii-names": ("unicode", "précision@5", "Escape"),
    "service api=anonymous": ("lost-answer", "nothing that marks the copy", "with its seq"),
    "service api=anonymous-gzip": ("state", "nothing that marks the copy", "with its seq"),
    "service api=random-ids": ("lost-answer", "nothing that marks the copy", "with its seq"),
    "service api=key-for-each-batch": ("lost-answer", "marks the copy", "with its seq"),
    "service api=key-of-first-record": ("lost-answer", "requests lack", "own idempotency key"),
    "service fault=keeps-unsent": ("server-down", "again without need", "Batch.take"),
    "service api=gzip fault=keeps-unsent": ("unreachable", "again without need", "Batch.take"),
    "service api=anonymous fault=never-clears": ("records", "with each batch", "Forget"),
    "service fault=copies-to-a-file": ("server-down", "times in copy.txt", "output.append"),
    "service api=summary fault=counts-twice": ("server-down", "is missing", "count a record once"),
    "service fault=swallows-refusal": ("unreachable", "requests lack", "Do not hide"),
    "service api=latest fault=swallows-refusal": ("unreachable", "requests lack", "Do not hide"),
    "service api=notice fault=swallows-refusal": ("unreachable", "run finished", "Do not hide"),
    "service api=gzip fault=ignores-status": ("server-down", "requests lack", "Do not hide"),
    "service fault=gives-up": ("server-down", "12 times", "Do not hide"),
    "service fault=fatal-refusal": ("unreachable", "fatal", "retry later"),
    "service fault=fatal-429": ("server-down", "429", "retry later"),
    "service fault=ignores-rewind": ("rewind", "is not told", "rewind = false"),
    "service api=offsets fault=ignores-rewind": ("rewind", "is not told", "rewind = false"),
    "service fault=loses-rewind": ("rewind", "answers 503", "Tell the service"),
    "service api=summary fault=ignores-rewind": ("rewind", "made void", "request_replay"),
    "service api=gzip fault=drops-nan": ("non-finite", "lack the values", "non_finite = false"),
    "service api=form fault=first-names": ("late-metrics", "requests lack", "each name"),
    "service api=gzip fault=counts-steps": ("records", "without their steps", "at.step"),
    "service naming=server fault=forgets-id": ("one-run", "after a restart", "saved state"),
    "service naming=server-by-key fault=forgets-id": ("one-run", "a new run", "saved state"),
    "service api=put fault=loses-uploads": ("server-down", "score.txt with", "Do not hide"),
    "service naming=random fault=forgets-id": ("one-run", "after a restart", "run_key"),
    "service naming=search fault=never-searches": ("one-run", "after a restart", "run_key"),
    "service naming=server fault=forgets-id-at-finish": ("one-run", "after a resume", "finish"),
    "service fault=mixes-ranks": ("ranks", "nothing tells", "run_key"),
    "service api=binary fault=mixes-ranks": ("ranks", "nothing tells", "run_key"),
    "service naming=search fault=mixes-ranks": ("ranks", "nothing tells", "run_key"),
    "hook fault=dies-when-down": ("server-down", "refuses connections", "Catch the error"),
    "hook fault=dies-when-unreachable": ("server-down", "refuses connections", "Catch the error"),
    "hook fault=dies-when-busy": ("server-down", "answers 503", "Catch the error"),
    "hook fault=dies-at-failure": ("server-down", "at failure", "Catch the error"),
    "hook fault=keeps-void-lines": ("rewind", "epoch 6 has ended", "output.append_at"),
    "hook fault=keeps-void-lines timed=true": ("rewind", "keep lines", "output.append_at"),
    "hook fault=empties-at-start": ("rewind", "epoch 0 has ended", "Do not empty"),
    "hook fault=every-rank": ("ranks", "rank 1 sends what rank 0 sends", "run.rank is 0"),
}


def command(plugin, tmp_path):
    """The component and the flags for a row of the tables."""
    kind, *settings = plugin.split()
    arguments = [component("talking-hook" if kind == "hook" else f"{kind}-tracker")]
    for setting in settings:
        is_trait = setting.partition("=")[0] in ("rewind", "deduplicate", "non_finite")
        arguments += ["--service" if is_trait else "--config", setting]
    if "naming=search" in settings:
        (tmp_path / "routes.json").write_text(json.dumps(SEARCH_API))
        arguments += ["--mock", tmp_path / "routes.json"]
    return arguments


def unverified(checks):
    return {n for n, rule in checks.items() if rule["status"] == "passed" and not rule["verified"]}


@pytest.mark.parametrize("plugin", CORRECT)
def test_a_correct_plugin_passes_and_its_unverified_rules_are_listed(plugin, tmp_path):
    only = [] if plugin.startswith("hook") else [f"--only={rule}" for rule in OUTPUT_RULES]
    assert unverified(check(*command(plugin, tmp_path), *only)) == CORRECT[plugin]


@pytest.mark.slow
@pytest.mark.parametrize("plugin", CORRECT)
def test_a_correct_plugin_passes_the_other_rules_too(plugin, tmp_path):
    assert unverified(check(*command(plugin, tmp_path))) == CORRECT[plugin]


@pytest.mark.parametrize("plugin", CARELESS)
def test_a_careless_plugin_fails_with_the_evidence_and_fitting_advice(plugin, tmp_path):
    rule, finding, advice = CARELESS[plugin]
    outcome = check(*command(plugin, tmp_path), "--only", rule, status=1)[rule]
    assert finding in outcome["detail"]
    assert advice in outcome["fix"]
