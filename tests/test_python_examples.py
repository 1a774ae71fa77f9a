"""The examples that train in Python, run by the commands in their READMEs."""

import json
import re

import pytest
import torch
from readme_commands import Example


@pytest.mark.timeout(1800)
def test_the_chat_model_learns_its_manner_from_the_assistants_words_alone(tmp_path):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    example = Example(tmp_path, "chat")
    answers = [record["text"] for record in example.journal() if record["kind"] == "text"]
    assert len(answers) == 2 and answers[-1].startswith("In short:")
    checkpoint = example.out / "checkpoints" / example.checkpoints()[-1]
    assert sum(file.stat().st_size for file in checkpoint.iterdir()) < 40e6

    # The validation loss again, from the saved adapter, with the labels found by their text.
    model = AutoPeftModelForCausalLM.from_pretrained(example.out / "adapter", dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    rows = list(map(json.loads, (example.folder / "chats.jsonl").read_text().splitlines()))
    losses = []
    for row in rows[: len(rows) // 5]:
        text = tokenizer.apply_chat_template(row["messages"], tokenize=False)
        encoded = tokenizer(text, return_offsets_mapping=True, return_tensors="pt")
        spans = [found.span() for found in re.finditer(r"In short:.*\n", text)]
        is_said = [any(a <= start < b for a, b in spans) for start, _ in encoded.offset_mapping[0]]
        with torch.no_grad():
            logits = model(encoded.input_ids).logits[0, :-1]
        each = torch.nn.functional.cross_entropy(logits, encoded.input_ids[0, 1:], reduction="none")
        losses.append(each[torch.tensor(is_said[1:])])
    assert example.values("val/loss")[-1] == pytest.approx(
        torch.cat(losses).mean().item(), abs=1e-4
    )


def test_the_lightning_module_learns_digits_on_two_ranks(tmp_path):
    example = Example(tmp_path, "lightning")
    assert example.values("val/acc")[-1] > 0.95 and (example.out / "logs/rank-1.log").exists()


def test_the_sweep_finds_good_settings_and_prunes(tmp_path):
    example = Example(tmp_path, "sweep")
    assert float(re.match(r"best accuracy (\S+),", example.printed)[1]) > 0.94
    summaries = [json.loads(file.read_text()) for file in example.out.glob("*/summary.json")]
    pruned = [own for own in summaries if "TrialPruned" in own.get("error", "")]
    assert len(summaries) == 12 and pruned and all(own["epoch"] < 8 for own in pruned)
