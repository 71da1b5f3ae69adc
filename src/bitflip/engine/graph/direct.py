"""A convolution of any window and stride, for batches so small that torch's is mostly overhead.

Arrays have their channels last, in multiples of `LANES`.
"""

import numpy as np
import torch
from numba import njit

from bitflip.engine.graph.simd import (
    LANES,
    Floats,
    at_least,
    inlined,
    load,
    splat,
    store,
    store_six_sums,
)

Steps = tuple[int, int, int, int]
"""The strides down and across, and the padding above and on the left."""


def packed_filters(weight: torch.Tensor) -> Floats:
    """From `[outputs, inputs, *taps]` to `[outputs / LANES, *taps, inputs, LANES]`."""
    packed: torch.Tensor = weight.unflatten(0, (-1, LANES)).permute(0, 3, 4, 2, 1)
    return packed.numpy().copy()


@inlined  # type: ignore[untyped-decorator]
def _read_window(
    x: Floats, corner: tuple[int, int, int], filters: Floats, windows: Floats, to: int
) -> None:
    (image, top, left), (_, height, width, channels) = corner, x.shape
    for row in range(top, top + filters.shape[1]):
        for column in range(left, left + filters.shape[2]):
            is_inside = 0 <= row < height and 0 <= column < width
            at = ((image * height + row) * width + column) * channels
            for lane in range(0, channels, LANES):
                store(windows, to + lane, load(x, at + lane) if is_inside else splat(0))
            to += channels


@njit(nogil=True, cache=True, error_model="numpy")  # type: ignore[untyped-decorator]
def convolve(
    steps: Steps,
    x: Floats,
    filters: Floats,
    bias: Floats,
    addend: Floats,
    floor: float,
    out: Floats,
) -> None:
    """`out = max(convolution + bias + addend, floor)`. `addend` may be empty."""
    (images, height, width, outputs), (down, across, above, on_the_left) = out.shape, steps
    terms = filters.size // outputs
    windows, sums = np.zeros((6, terms), np.float32), np.empty((6, LANES), np.float32)
    image = row = column = 0
    for start in range(0, images * height * width, 6):
        count = min(6, images * height * width - start)
        for n in range(count):
            corner = image, row * down - above, column * across - on_the_left
            _read_window(x, corner, filters, windows, n * terms)
            column += 1
            if column == width:
                image, row, column = (image + 1, 0, 0) if row + 1 == height else (image, row + 1, 0)
        for lane in range(0, outputs, LANES):
            store_six_sums(windows, 0, terms, filters, lane * terms, terms, sums, 0, LANES)
            for n in range(count):
                at = (start + n) * outputs + lane
                value = load(sums, n * LANES) + load(bias, lane)
                value = value + load(addend, at) if addend.size else value
                store(out, at, at_least(value, splat(floor)))
