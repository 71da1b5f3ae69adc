"""Values to stored words and back."""

import torch

from bitflip.errors import BitflipError
from bitflip.formats.base import Format
from bitflip.formats.binary import Binary
from bitflip.formats.gguf import Q4, Q8
from bitflip.formats.gguf_blocks import BLOCK_TYPES
from bitflip.formats.integer import Affine, Symmetric
from bitflip.formats.mxfp4 import MXFP4
from bitflip.formats.nf4 import NF4
from bitflip.formats.plain import Plain

FORMATS: dict[str, Format] = {
    format.name: format
    for format in (
        Plain(torch.float64),
        Plain(torch.float32),
        Plain(torch.float16),
        Plain(torch.bfloat16),
        Plain(torch.float8_e4m3fn),
        Plain(torch.float8_e5m2),
        *(
            kind(bits, per_channel=per_channel)
            for per_channel in (False, True)
            for kind in (Symmetric, Affine)
            for bits in (8, 4, 2)
        ),
        Binary(),
        NF4(),
        MXFP4(),
        Q8(),
        Q4(),
    )
}
EVERY_FORMAT = {own.format.name: own.format for own in BLOCK_TYPES.values()} | FORMATS
"""Also those that only a file can bring."""


def format_named(name: str | torch.dtype) -> Format:
    try:
        return FORMATS[str(name).removeprefix("torch.").strip().lower()]
    except KeyError:
        raise BitflipError(
            f"There is no format {name!r}. Choose one of: {', '.join(FORMATS)}."
        ) from None
