"""The network that a GGUF file describes, built from transformers' layers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from bitflip.errors import BitflipError
from bitflip.extras import import_extra
from bitflip.text import listed

FAMILIES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM"}
ROPE_FACTORS = "rope_freqs.weight"
SETTINGS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}


class _Interleaved(nn.Linear):
    """A Llama file has the numbers that rotate together side by side, not half a head apart."""

    head: int

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        pairs: torch.Tensor = super().forward(input).unflatten(-1, (-1, self.head // 2, 2))
        return pairs.transpose(-1, -2).flatten(-3)


def check_family(name: str, metadata: Mapping[str, Any]) -> str:
    family = str(metadata.get("general.architecture"))
    if family not in FAMILIES:
        raise BitflipError(
            f"{name} is of the family {family!r}, and bitflip runs only {listed(FAMILIES)}. Study "
            "the model that it was made from, as hf:org/name, in the format q8_0 or q4_0."
        )
    scaling = metadata.get(f"{family}.rope.scaling.type", "none")
    for is_there, what in (
        (metadata.get(f"{family}.expert_count"), "a mixture of experts"),
        (scaling != "none", f"a model with {scaling} scaling of positions"),
    ):
        if is_there:
            raise BitflipError(f"{name} is {what}, which bitflip cannot run. Give another model.")
    if metadata.get("split.count", 1) > 1:
        raise BitflipError(f"{name} is one of several parts. Join them with llama-gguf-split.")
    return family


def network_for(
    name: str, metadata: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]
) -> tuple[nn.Module, dict[str, str]]:
    """It holds these very tensors. Also gives the file's name for each of its parameters."""
    family, gguf = check_family(name, metadata), import_extra("gguf", "gguf")
    kind = getattr(import_extra("transformers", "gguf"), FAMILIES[family])
    config = kind.config_class(**_settings(family, metadata, tensors))
    with torch.device("meta"):
        model = kind(config).eval()
        for layer in model.model.layers if family == "llama" else ():
            for own in ("q_proj", "k_proj"):
                plain = getattr(layer.self_attn, own)
                new = _Interleaved(plain.in_features, plain.out_features, plain.bias is not None)
                new.head = config.head_dim
                setattr(layer.self_attn, own, new.eval())
    known = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.num_hidden_layers)
    wanted = dict(model.named_parameters())
    names = {own: known.get_name(own, (".weight", ".bias")) for own in wanted}
    if odd := sorted({*names.values()} ^ {*tensors} - {ROPE_FACTORS}):
        raise BitflipError(
            f"The tensors of {name} are not those of a plain {family}: it lacks or adds "
            f"{listed(odd)}. Give a whole file of such a model."
        )
    model.load_state_dict({own: tensors[names[own]] for own in wanted}, strict=False, assign=True)
    if config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    model.model.rotary_emb.inv_freq /= tensors.get(ROPE_FACTORS, 1)
    return model, names


def _settings(
    family: str, metadata: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]
) -> dict[str, Any]:
    settings = {own: metadata[f"{family}.{key}"] for key, own in SETTINGS.items()}
    heads, theta = settings["num_attention_heads"], metadata.get(f"{family}.rope.freq_base", 1e4)
    head = len(tensors["blk.0.attn_q.weight"]) // heads
    if metadata.get(f"{family}.rope.dimension_count", head) != head:
        raise ValueError("only a part of each head rotates")
    return settings | {
        "head_dim": head,
        "num_key_value_heads": metadata.get(f"{family}.attention.head_count_kv", heads),
        "rope_parameters": {"rope_type": "default", "rope_theta": theta},
        "vocab_size": len(tensors["token_embd.weight"]),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": metadata.get("tokenizer.ggml.eos_token_id"),
    }
