"""Calling a causal language model, and its tokenizer."""

import copy
import inspect
import os
import tempfile
from pathlib import Path
from typing import Any, Self

import torch

from bitflip.errors import BitflipError, brief
from bitflip.extras import import_extra
from bitflip.tasks.logits import logits_in
from bitflip.torch_internals import uncompiled


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def tokenizer_from(source: Any) -> Any:
    """A Hugging Face tokenizer as it is, or by the name, folder or GGUF file of its model."""
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source).removeprefix("hf:")
        library = import_extra("transformers", "hf")
        if is_gguf(name):
            return _tokenizer_in(Path(name), library)
        try:
            return library.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except Exception as error:
            raise BitflipError(
                f"Cannot load a tokenizer from {name} ({brief(error)}). "
                "Check the name and the network."
            ) from error
    if not hasattr(source, "encode"):
        raise BitflipError(
            f"A {type(source).__name__} is no tokenizer. Give a Hugging Face tokenizer, or the "
            "name of its model."
        )
    return source


def _tokenizer_in(file: Path, library: Any) -> Any:
    try:
        # In a folder of its own, or the library would also read the tokenizer files beside it.
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, file.name).symlink_to(file.resolve(strict=True))
            return library.TokenizersBackend.from_pretrained(folder, gguf_file=file.name)
    except Exception as error:
        raise BitflipError(
            f"Cannot read a tokenizer from {file} ({brief(error)}). Check the path, and that it "
            "is a whole GGUF file of a language model."
        ) from error


class LanguageModel:
    """Any module from tokens to logits. To generate, it must take Hugging Face's keywords."""

    def __init__(self, module: Any) -> None:
        if not isinstance(module, torch.nn.Module):
            raise BitflipError("Language tasks need a PyTorch model. Give one, or hf:org/name.")
        weight = next(module.parameters())
        self.module = module
        self.stand_ins: dict[str, torch.Tensor] = {}
        self.device = weight.device
        self.is_half = weight.element_size() < 4
        # A wrapper, such as an adapter's or the compiler's, hands keywords on to the model in it.
        inner = next(filter(_generates, module.modules()), uncompiled(module))
        own, handed_on = (inspect.signature(m.forward).parameters for m in (module, inner))
        hands_on = any(parameter.kind == parameter.VAR_KEYWORD for parameter in own.values())
        self.keywords = {*own, *(handed_on if hands_on else ())}
        self.context = getattr(getattr(inner, "config", None), "max_position_embeddings", None)
        own_ends = getattr(getattr(inner, "generation_config", None), "eos_token_id", None)
        self.ends: set[Any] = set(own_ends if isinstance(own_ends, list) else [own_ends])

    def tensor(self, tokens: Any) -> torch.Tensor:
        return torch.as_tensor(tokens, device=self.device)

    def call(self, tokens: torch.Tensor, **keywords: Any) -> Any:
        """Keywords that the module does not know are left out."""
        known = {name: value for name, value in keywords.items() if name in self.keywords}
        if self.stand_ins:
            return torch.func.functional_call(self.module, self.stand_ins, tokens, known)
        return self.module(tokens, **known)

    def holding(self, stand_ins: dict[str, torch.Tensor]) -> Self:
        """The same model, with other tensors in the place of its parameters."""
        model = copy.copy(self)
        model.stand_ins = stand_ins
        return model

    def logits(self, tokens: torch.Tensor, last: int = 0) -> torch.Tensor:
        """`[batch, tokens, vocabulary]`, or for the `last` positions only."""
        output = self.call(tokens, use_cache=False, logits_to_keep=last)
        logits = logits_in(output)
        if not isinstance(logits, torch.Tensor) or logits.ndim != 3:
            raise BitflipError(
                f"{type(self.module).__name__} does not give logits for each token. "
                "Give a causal language model, with its head."
            )
        return logits[:, -last:]


def _generates(module: torch.nn.Module) -> bool:
    return "generation_config" in vars(module)
