"""Tunes a chat model on a JSON Lines file of conversations: python tune.py FILE OUT."""

import sys
from functools import partial
from typing import Any

import datasets
import peft
import roundpen
import transformers

NAME, (FILE, OUT) = "HuggingFaceTB/SmolLM2-135M-Instruct", sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
tokens = partial(tokenizer.apply_chat_template, return_dict=False)
prompt = partial(tokens, add_generation_prompt=True)
transformers.set_seed(0)
base = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
model = peft.get_peft_model(base, lora)


def encode(turns: list[Any]) -> dict[str, list[int]]:
    """Only what the assistant says has a label, and so counts in the loss."""
    labels = [-100] * len(ids := tokens(turns))
    for n in (n for n, turn in enumerate(turns) if turn["role"] == "assistant"):
        said = slice(len(prompt(turns[:n])), len(tokens(turns[: n + 1])))
        labels[said] = ids[said]
    return {"input_ids": ids, "labels": labels}


def log_answer() -> None:
    asked = prompt([{"role": "user", "content": "What is a comet?"}], return_tensors="pt")
    answer = model.generate(asked.to(model.device), max_new_tokens=24)[0, asked.shape[1] :]
    roundpen.current().trackers.log_text("answer", tokenizer.decode(answer))


model.after_validation = log_answer
chats = [encode(turns) for turns in datasets.Dataset.from_json(FILE)["messages"]]
settings = {"out": OUT, "model": {"save_trained_only": True}, "tracker": {"use": "report"}}
trainer = roundpen.Trainer(settings | {"data": {"batch_size": 4}, "trainer": {"max_epochs": 2}})
held_out, pad = len(chats) // 5, transformers.DataCollatorForSeq2Seq(tokenizer)
trainer.fit(model, chats[held_out:], chats[:held_out], collate_fn=pad, resume=True)
if trainer.rank == 0:
    model.save_pretrained(f"{OUT}/adapter")
