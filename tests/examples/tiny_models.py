"""Saves models with seeded random weights, without the seconds that importing transformers takes."""

import json

import numpy as np

WIDTH = 16
#: The tokenizer's last word has no row in the model, as when a token is added and the model is not resized.
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{number}" for number in range(50)), "poison"]


def save_bert(folder, positions, inner):
    """Its layer does all its work and adds nothing, so the function returned can tell a text's vector."""
    random = np.random.default_rng(0)
    table = random.normal(size=(len(WORDS) - 1, WIDTH))
    weights = {
        "embeddings.word_embeddings.weight": table,
        "embeddings.position_embeddings.weight": np.zeros((positions, WIDTH)),
        "embeddings.token_type_embeddings.weight": np.zeros((2, WIDTH)),
    }
    layer = "encoder.layer.0"
    for name in ("embeddings", f"{layer}.attention.output", f"{layer}.output"):
        weights |= _layer(f"{name}.LayerNorm", np.ones(WIDTH), WIDTH)
    for name in ("pooler.dense", *(f"{layer}.attention.self.{part}" for part in ("query", "key", "value"))):
        weights |= _layer(name, random.normal(size=(WIDTH, WIDTH)), WIDTH)
    weights |= _layer(f"{layer}.attention.output.dense", np.zeros((WIDTH, WIDTH)), WIDTH)
    weights |= _layer(f"{layer}.intermediate.dense", random.normal(size=(inner, WIDTH)), inner)
    weights |= _layer(f"{layer}.output.dense", np.zeros((WIDTH, inner)), WIDTH)
    sizes = {"hidden_size": WIDTH, "intermediate_size": inner, "max_position_embeddings": positions}
    _save(folder, weights, model_type="bert", num_hidden_layers=1, num_attention_heads=1, **sizes)

    def vector_of(words):
        rows = table[[WORDS.index(word) for word in ("[CLS]", *words[: positions - 2], "[SEP]")]]
        total = ((rows - rows.mean(1, keepdims=True)) / rows.std(1, keepdims=True)).sum(0)
        return total / np.linalg.norm(total)

    return vector_of


def save_gpt2(folder):
    random = np.random.default_rng(0)
    weights = {
        "wte.weight": random.normal(size=(len(WORDS) - 1, WIDTH)),
        "wpe.weight": random.normal(size=(64, WIDTH)),
    }
    for name in ("h.0.ln_1", "h.0.ln_2", "ln_f"):
        weights |= _layer(name, np.ones(WIDTH), WIDTH)
    widths = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for name, (before, after) in widths.items():
        weights |= _layer(f"h.0.{name}", random.normal(size=(before * WIDTH, after * WIDTH)), after * WIDTH)
    sizes = {"n_embd": WIDTH, "n_positions": 64, "n_layer": 1, "n_head": 1}
    _save(folder, weights, model_type="gpt2", bos_token_id=2, eos_token_id=3, **sizes)


def _layer(name, weight, outputs):
    return {f"{name}.weight": weight, f"{name}.bias": np.zeros(outputs)}


def _save(folder, weights, **config):
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    folder.mkdir()
    arrays = {name: value.astype(np.float32) for name, value in weights.items()}
    save_file(arrays, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps({"vocab_size": len(WORDS) - 1, **config}))
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "pad_token": "[PAD]",
        "eos_token": "[SEP]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
