"""A short text, a tokenizer for it, and small models that have half learnt it."""

from functools import cache

import tokenizers
import torch
import transformers

TEXT = "A cosmic ray struck the memory, and one bit of 135 million turned over.\n" * 3


@cache
def tokenizer():
    pieces = tokenizers.ByteLevelBPETokenizer()
    pieces.train_from_iterator([TEXT], 288, 1, special_tokens=["<end>"], show_progress=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces._tokenizer, eos_token="<end>"
    )


def trained(family="llama", width=32, steps=20, **settings):
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": len(tokenizer())}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, eos_token_id=0, **sizes | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    tokens = torch.tensor([tokenizer().encode(TEXT)])
    optimiser = torch.optim.Adam(model.parameters(), 0.3 / width)
    for _ in range(steps):
        model(tokens, labels=tokens).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    for parameter in model.parameters():
        parameter.data = parameter.data.half().float()
    return model.eval()
