"""Writing a Hugging Face Llama or Qwen2 as GGUF, with the `gguf` package alone."""

import json

import gguf
import numpy as np

KIND = gguf.GGMLQuantizationType


def as_float16(name, values):
    return (values.astype(np.float16), KIND.F16) if values.ndim > 1 else (values, KIND.F32)


def write_gguf(model, tokenizer, path, stored=as_float16, pre="default", family=None, more=None):
    """`stored` takes a tensor's name and values, and gives what to write and its type."""
    config, family = model.config, family or model.config.model_type
    writer = gguf.GGUFWriter(path, family)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    _add_tokenizer(writer, tokenizer, pre)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    head = config.hidden_size // config.num_attention_heads
    for own, parameter in model.named_parameters():
        name, values = names.get_name(own, (".weight", ".bias")), parameter.detach().float().numpy()
        if family == "llama" and ("attn_q." in name or "attn_k." in name):
            halves = values.reshape(-1, 2, head // 2, *values.shape[1:])
            values = np.ascontiguousarray(halves.swapaxes(1, 2)).reshape(values.shape)
        content, kind = stored(name, values)
        writer.add_tensor(name, content, raw_dtype=kind)
    for name, values in (more or {}).items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_tokenizer(writer, tokenizer, pre):
    tokens = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    special, kinds = set(tokenizer.added_tokens_decoder), gguf.TokenType
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if n in special else 1 for n in range(len(tokens))])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
