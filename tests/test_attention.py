"""An exported transformers model has an attention mask only where some batch may need one."""

import json
import zipfile

import models
import pytest
import roundpen
import torch
from harness import Run
from safetensors.torch import save_file
from torch import nn

pytestmark = pytest.mark.filterwarnings("error::roundpen.ExportWarning")

TOKENS = torch.randint(1, models.WORDS, (2, 12), generator=torch.Generator().manual_seed(0))
TEXT = {"input_ids": TOKENS, "labels": TOKENS}
# Large weights, so that what a token attends to shows in the loss.
SHARP = {**models.TRANSFORMER, "initializer_range": 0.5}


def gemma(window):
    """A layer with a sliding window, then one without; both share keys and values among heads."""
    from transformers import Gemma3ForCausalLM, Gemma3TextConfig

    torch.manual_seed(0)
    config = Gemma3TextConfig(
        **SHARP | {"num_hidden_layers": 2},
        layer_types=["sliding_attention", "full_attention"],
        sliding_window=window,
        num_key_value_heads=1,
        head_dim=8,
    )
    return Gemma3ForCausalLM(config)


def gpt2():
    model = models.build("gpt2").model
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.5)
    return model


class Supplying(nn.Module):
    """Gives GPT-2 arguments that it makes itself."""

    def __init__(self, arguments):
        super().__init__()
        self.model, self.arguments = gpt2(), arguments

    def forward(self, input_ids, labels, use_cache=False):
        arguments = self.arguments(input_ids)
        return self.model(input_ids, labels=labels, use_cache=use_cache, **arguments)


def attention_calls(path):
    """For each attention in the training graph, the optional arguments that it uses."""
    graph = json.loads(zipfile.ZipFile(path).read("model/models/training.json"))
    return [
        {
            given["name"]
            for given in node["inputs"][3:]
            if "as_tensor" in given["arg"] or given["arg"].get("as_bool")
        }
        for node in graph["graph_module"]["graph"]["nodes"]
        if "scaled_dot_product_attention" in node["target"]
    ]


def assert_eager_loss(archive, model, batch):
    folder = archive.parent / f"length-{batch['input_ids'].shape[1]}"
    data = {"file": "data.safetensors"}
    run = Run(
        folder,
        model={"file": archive},
        data={"batch_size": 2, "shuffle": False, "train": data, "val": data},
        trainer={"max_epochs": 1},
        optimizer={"lr": 0},
    )
    save_file({k: v.contiguous().clone() for k, v in batch.items()}, folder / data["file"])
    run.train()
    losses = run.values("train/loss") + run.values("val/loss")
    expected = model(**batch, use_cache=False).loss.item()
    assert losses == pytest.approx([expected] * 2, abs=1e-5)


def cut(batch, length):
    return {name: tensor[:, :length].contiguous() for name, tensor in batch.items()}


def test_only_a_window_that_a_sequence_may_outgrow_keeps_its_mask(tmp_path):
    model = gemma(window=6)
    path = roundpen.export(model, cut(TEXT, 4), tmp_path / "model.pt2", dynamic=1)
    assert attention_calls(path) == [{"attn_mask"}, {"is_causal", "enable_gqa"}]
    for length in (2, 6, 12):
        assert_eager_loss(path, model, cut(TEXT, length))


def test_a_window_longer_than_a_fixed_length_needs_no_mask(tmp_path):
    model = gemma(window=13)
    path = roundpen.export(model, TEXT, tmp_path / "model.pt2")
    assert attention_calls(path) == [{"is_causal", "enable_gqa"}] * 2
    assert_eager_loss(path, model, TEXT)


def test_padding_at_the_end_needs_no_mask(tmp_path):
    model = gpt2()
    path = roundpen.export(model, TEXT, tmp_path / "model.pt2", dynamic=1)
    assert attention_calls(path) == [{"is_causal"}]
    mask = torch.arange(12) < torch.tensor([[5], [12]])
    padded = {"labels": TOKENS.masked_fill(~mask, -100), "attention_mask": mask.long()}
    assert_eager_loss(path, model, TEXT | padded)


@pytest.mark.parametrize(("kind", "used"), [("GPT2", {"is_causal"}), ("Bert", set())])
def test_a_classifier_without_a_mask_takes_one_token(tmp_path, kind, used):
    import transformers

    config = models.build(kind.lower()).model.config
    config.num_labels, config.pad_token_id = 3, 0
    model = getattr(transformers, f"{kind}ForSequenceClassification")(config)
    batch = {"input_ids": TOKENS, "labels": torch.tensor([0, 2])}
    path = roundpen.export(model, batch, tmp_path / "model.pt2", dynamic=1)
    assert attention_calls(path) == [used]
    assert_eager_loss(path, model, batch | {"input_ids": TOKENS[:, :1]})


def starts_with_padding(tokens):
    mask = torch.ones_like(tokens)
    mask[:, 0] = 0
    return {"attention_mask": mask}


def positions(tokens):
    return torch.arange(tokens.shape[1]).unsqueeze(0).expand(tokens.shape[0], -1)


def packed(tokens):
    return {"position_ids": positions(tokens) % 5}


@pytest.mark.parametrize(
    ("harmless", "needing_a_mask"),
    [
        ({"attention_mask": torch.ones_like(TOKENS)}, starts_with_padding(TOKENS)),
        ({"position_ids": positions(TOKENS)}, packed(TOKENS)),
    ],
)
def test_masks_and_positions_of_the_batch_count_whatever_the_example_had(
    tmp_path, harmless, needing_a_mask
):
    model = gpt2()
    path = roundpen.export(model, TEXT | harmless, tmp_path / "model.pt2", dynamic=1)
    assert_eager_loss(path, model, TEXT | needing_a_mask)


@pytest.mark.parametrize(
    ("arguments", "used"),
    [
        (lambda tokens: {"attention_mask": torch.ones_like(tokens)}, "is_causal"),
        (starts_with_padding, "attn_mask"),
        (packed, "attn_mask"),
    ],
)
def test_masks_and_positions_that_the_model_makes_count_if_they_hide_anything(
    tmp_path, arguments, used
):
    model = Supplying(arguments)
    path = roundpen.export(model, TEXT, tmp_path / "model.pt2", dynamic=1)
    assert attention_calls(path) == [{used}]
    assert_eager_loss(path, model, TEXT)
