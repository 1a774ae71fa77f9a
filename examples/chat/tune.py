"""Tunes a chat model on a JSON Lines file of conversations: python tune.py FILE OUT."""

import sys
from typing import Any

import datasets
import peft
import roundpen
import transformers

NAME, (FILE, OUT) = "HuggingFaceTB/SmolLM2-135M-Instruct", sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
base = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
transformers.set_seed(0)
model = peft.get_peft_model(
    base, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
)


def tokens(messages: list[Any], **options: Any) -> Any:
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)


def encode(row: dict[str, Any]) -> dict[str, list[int]]:
    """Only what the assistant says has a label, and so counts in the loss."""
    ids, turns = tokens(row["messages"]), row["messages"]
    labels = [-100] * len(ids)
    for n in (n for n, turn in enumerate(turns) if turn["role"] == "assistant"):
        said = slice(
            len(tokens(turns[:n], add_generation_prompt=True)), len(tokens(turns[: n + 1]))
        )
        labels[said] = ids[said]
    return {"input_ids": ids, "labels": labels}


def log_answer() -> None:
    question = [{"role": "user", "content": "What is a comet?"}]
    asked = tokens(question, add_generation_prompt=True, return_tensors="pt").to(model.device)
    answer = model.generate(asked, attention_mask=asked >= 0, max_new_tokens=24)[
        0, asked.shape[1] :
    ]
    roundpen.current().trackers.log_text(
        "answer", tokenizer.decode(answer, skip_special_tokens=True)
    )


chats = datasets.Dataset.from_json(FILE)
chats = chats.map(encode, remove_columns=chats.column_names).train_test_split(0.2, seed=0)
model.after_validation = log_answer
trainer = roundpen.Trainer(
    {
        "out": OUT,
        "model": {"save_trained_only": True},
        "data": {"batch_size": 4},
        "trainer": {"max_epochs": 2, "log_every_n_steps": 1},
        "optimizer": {"kind": "adamw", "lr": 1e-3},
        "tracker": [{"use": "report"}],
    }
)
pad = transformers.DataCollatorForSeq2Seq(tokenizer)
trainer.fit(model, chats["train"], chats["test"], collate_fn=pad, resume=True)
if trainer.rank == 0:
    model.save_pretrained(f"{OUT}/adapter")
