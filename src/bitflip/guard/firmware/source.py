"""The tables for a file's bytes, filled into the C templates."""

import hashlib
from importlib.resources import files
from string import Template

import numpy as np

HEADER, SOURCE = "bitflip_guard.h", "bitflip_guard.c"
MARK = "/* Written by bitflip guard export"
INDEX_BITS, HASH_BYTES = 10, 16
BLOCK_BYTES = 4 << INDEX_BITS


def sources_for(content: bytes) -> dict[str, str]:
    """By their file names."""
    blocks = [content[at : at + BLOCK_BYTES] for at in range(0, len(content), BLOCK_BYTES)]
    facts = {
        "mark": f"{MARK}, for the file whose SHA-256 is",
        "sha256": hashlib.sha256(content).hexdigest(),
        "size": len(content),
        "blocks": len(blocks),
        "index_bits": INDEX_BITS,
        "table": "\n".join(map(_entry_for, blocks)),
    }
    templates = files(__package__)
    return {
        name: Template((templates / f"{name}.in").read_text()).substitute(facts)
        for name in (HEADER, SOURCE)
    }


def _entry_for(block: bytes) -> str:
    words = np.frombuffer(block.ljust(BLOCK_BYTES, b"\0"), "<u4")
    groups = [words[np.arange(len(words)) >> bit & 1 == 1] for bit in range(INDEX_BITS)]
    parity = [np.bitwise_xor.reduce(group) for group in (*groups, words)]
    digest = np.frombuffer(hashlib.blake2s(block, digest_size=HASH_BYTES).digest(), "<u4")
    parts = (", ".join(f"0x{word:08x}" for word in part) for part in (digest, parity))
    return "    {{{{{}}}, {{{}}}}},".format(*parts)
