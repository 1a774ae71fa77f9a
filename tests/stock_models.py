"""Tiny stock models of transformers that cannot be exported, each with ten samples."""

import torch
import transformers as T

SAMPLES = 10
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
ENCODER = {**SIZES, "num_attention_heads": 2}
BOTH_HALVES = {"d_model": 16} | {
    f"{half}_{key}": value
    for half in ["encoder", "decoder"]
    for key, value in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 16), ("layerdrop", 0.0)]
}


def tokens(length=8):
    return torch.randint(3, 30, (length,))


def masked(labels):
    """Each sample has another number of tokens that count."""
    return labels.masked_fill(torch.arange(len(labels)) > torch.randint(1, len(labels), ()), -100)


def text():
    ids = tokens()
    return {"input_ids": ids, "labels": masked(ids)}


def mixtral():
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 2}
    return T.MixtralForCausalLM(T.MixtralConfig(vocab_size=32, **ENCODER, **experts)), text


def mamba():
    config = T.MambaConfig(vocab_size=32, hidden_size=16, state_size=4, num_hidden_layers=2)
    return T.MambaForCausalLM(config), text


def llama():
    return T.LlamaForCausalLM(T.LlamaConfig(vocab_size=32, **ENCODER)), text


def lora():
    import peft

    model, sample = llama()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"])
    return peft.get_peft_model(model, config), sample


def clip():
    config = T.CLIPConfig(
        text_config={"vocab_size": 32, "bos_token_id": 0, "eos_token_id": 2, **ENCODER},
        vision_config={"image_size": 8, "patch_size": 4, **ENCODER},
        projection_dim=8,
    )
    return T.CLIPModel(config), lambda: {
        "input_ids": tokens(),
        "pixel_values": torch.randn(3, 8, 8),
    }


def wav2vec2():
    places = ["hidden", "activation", "attention", "feat_proj", "final"]
    config = T.Wav2Vec2Config(
        vocab_size=32,
        conv_dim=(8, 8),
        conv_stride=(4, 2),
        conv_kernel=(4, 2),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        layerdrop=0.0,
        apply_spec_augment=False,
        ctc_loss_reduction="mean",
        **{f"{place}_dropout": 0.0 for place in places},
        **ENCODER,
    )
    sample = lambda: {"input_values": torch.randn(160), "labels": masked(tokens(4))}
    return T.Wav2Vec2ForCTC(config), sample


def detr():
    backbone = T.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_features=["stage2"]
    )
    config = T.DetrConfig(
        backbone_config=backbone, num_queries=4, num_labels=3, dropout=0.0, **BOTH_HALVES
    )

    def sample():
        count = int(torch.randint(1, 4, ()))
        boxes = torch.rand(count, 4) * 0.3 + 0.3
        target = {"class_labels": torch.randint(3, (count,)), "boxes": boxes}
        return {"pixel_values": torch.randn(3, 32, 32), "labels": target}

    model = T.DetrForObjectDetection(config)
    # The decoder starts from zeros, whose layer norm has gradients in the thousands.
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.3)
    return model, sample


def m2m100():
    config = T.M2M100Config(vocab_size=32, dropout=0.0, attention_dropout=0.0, **BOTH_HALVES)
    sample = lambda: {"input_ids": tokens(), "labels": masked(tokens(5))}
    return T.M2M100ForConditionalGeneration(config), sample


MODELS = {
    make.__name__: make for make in [mixtral, mamba, clip, wav2vec2, detr, m2m100, llama, lora]
}


def make(name):
    torch.manual_seed(0)
    model, sample = MODELS[name]()
    return model, [sample() for _ in range(SAMPLES)]


def collate(samples):
    columns = {key: [sample[key] for sample in samples] for key in samples[0]}
    return {key: torch.stack(c) if torch.is_tensor(c[0]) else c for key, c in columns.items()}
