"""A 3x3 convolution with a quarter of the multiplications: Winograd's F(4x4, 3x3).

See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016). A tile of 6x6 inputs
is transformed, each of its 36 places is multiplied by a matrix over the channels, and the products
are transformed back into 4x4 outputs. Arrays have their channels last, in multiples of `LANES`.
"""

from typing import Any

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

Six = tuple[Any, Any, Any, Any, Any, Any]
Corner = tuple[int, int, int]
"""Of a tile's outputs: the image, the row and the column."""

TILE, PLACES = 4, 36
TILES_AT_ONCE = 12
"""Few enough for the processor's cache, and a multiple of the six that are multiplied together."""
HEADROOM = 2.0**14
"""Inputs are divided by it, so that only an output can overflow, and no transform."""
ALONG_AN_AXIS = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]])
FILTER_TRANSFORM = np.kron(ALONG_AN_AXIS / 24, ALONG_AN_AXIS / 24).astype(np.float32)


def transformed_filters(weight: torch.Tensor) -> Floats:
    """From `[outputs, inputs, 3, 3]` to `[36, outputs / LANES, inputs, LANES]`."""
    taps = weight.unflatten(0, (-1, LANES)).transpose(1, 2).reshape(-1, 9)
    places: torch.Tensor = torch.from_numpy(FILTER_TRANSFORM) @ taps.T
    return places.view(PLACES, -1, weight.shape[1], LANES).numpy()


@inlined  # type: ignore[untyped-decorator]
def _load_six(source: Floats, at: int, step: int) -> Six:
    a, b, c = load(source, at), load(source, at + step), load(source, at + 2 * step)
    d, e, f = load(source, at + 3 * step), load(source, at + 4 * step), load(source, at + 5 * step)
    return a, b, c, d, e, f


@inlined  # type: ignore[untyped-decorator]
def _scaled(six: Six, factor: float) -> Six:
    (a, b, c, d, e, f), times = six, splat(factor)
    return a * times, b * times, c * times, d * times, e * times, f * times


@inlined  # type: ignore[untyped-decorator]
def _store_transformed(six: Six, target: Floats, to: int, step: int) -> None:
    a, b, c, d, e, f = six
    two, four, five = splat(2), splat(4), splat(5)
    store(target, to, four * a - five * c + e)
    store(target, to + step, (e - four * c) + (d - four * b))
    store(target, to + 2 * step, (e - four * c) - (d - four * b))
    store(target, to + 3 * step, (e - c) + two * (d - b))
    store(target, to + 4 * step, (e - c) - two * (d - b))
    store(target, to + 5 * step, four * b - five * d + f)


@inlined  # type: ignore[untyped-decorator]
def _store_outputs(six: Six, target: Floats, to: int, step: int) -> None:
    a, b, c, d, e, f = six
    store(target, to, a + (b + c) + (d + e))
    store(target, to + step, (b - c) + splat(2) * (d - e))
    store(target, to + 2 * step, (b + c) + splat(4) * (d + e))
    store(target, to + 3 * step, (b - c) + splat(8) * (d - e) + f)


@inlined  # type: ignore[untyped-decorator]
def _read_tile(x: Floats, corner: Corner, tiles: Floats, to: int, work: Floats) -> None:
    """Into `[36, channels]` of `tiles`, with zeros for the padding."""
    (image, top, left), (_, height, width, channels), zero = corner, x.shape, splat(0)
    for lane in range(0, channels, LANES):
        for row in range(6):
            six: Six = zero, zero, zero, zero, zero, zero
            if 0 < top + row <= height:
                at = ((image * height + top + row - 1) * width + left) * channels + lane
                six = (
                    load(x, at - channels) if left else zero,
                    load(x, at),
                    load(x, at + channels) if left + 1 < width else zero,
                    load(x, at + 2 * channels) if left + 2 < width else zero,
                    load(x, at + 3 * channels) if left + 3 < width else zero,
                    load(x, at + 4 * channels) if left + 4 < width else zero,
                )
            _store_transformed(_scaled(six, 1 / HEADROOM), work, 6 * row * LANES, LANES)
        for column in range(6):
            six = _load_six(work, column * LANES, 6 * LANES)
            _store_transformed(six, tiles, to + column * channels + lane, 6 * channels)


@inlined  # type: ignore[untyped-decorator]
def _multiply(tiles: Floats, count: int, filters: Floats, products: Floats) -> None:
    _, groups, channels, _ = filters.shape
    step, gap = PLACES * channels, PLACES * groups * LANES
    for place in range(PLACES):
        for group in range(groups):
            at = (place * groups + group) * channels * LANES
            for first in range(0, count, 6):
                own = (first * PLACES + place) * channels
                to = first * gap + (place * groups + group) * LANES
                store_six_sums(tiles, own, step, filters, at, channels, products, to, gap)


@inlined  # type: ignore[untyped-decorator]
def _corner_of(tile: int, down: int, across: int) -> Corner:
    band = tile // across
    return band // down, band % down * TILE, tile % across * TILE


@njit(nogil=True, cache=True, error_model="numpy")  # type: ignore[untyped-decorator]
def convolve(
    x: Floats, filters: Floats, bias: Floats, addend: Floats, floor: float, out: Floats
) -> None:
    """`out = max(convolution + bias + addend, floor)`, padded by 1. `addend` may be empty."""
    images, height, width, outputs = out.shape
    down, across = -(-height // TILE), -(-width // TILE)
    tiles = np.zeros((TILES_AT_ONCE, PLACES, x.shape[3]), np.float32)
    products = np.empty((TILES_AT_ONCE, PLACES, outputs), np.float32)
    work = np.empty(PLACES * LANES, np.float32)
    for start in range(0, images * down * across, TILES_AT_ONCE):
        count = min(TILES_AT_ONCE, images * down * across - start)
        for n in range(count):
            _read_tile(x, _corner_of(start + n, down, across), tiles, n * PLACES * x.shape[3], work)
        _multiply(tiles, count, filters, products)
        for n in range(count):
            image, top, left = _corner_of(start + n, down, across)
            for lane in range(0, outputs, LANES):
                for column in range(6):
                    six = _load_six(products, (n * PLACES + column) * outputs + lane, 6 * outputs)
                    _store_outputs(six, work, column * LANES, 6 * LANES)
                for row in range(min(TILE, height - top)):
                    _store_outputs(
                        _load_six(work, 6 * row * LANES, LANES), work, 6 * row * LANES, LANES
                    )
                    for column in range(min(TILE, width - left)):
                        at = ((image * height + top + row) * width + left + column) * outputs + lane
                        value = load(work, (6 * row + column) * LANES)
                        value = value * splat(HEADROOM) + load(bias, lane)
                        value = value + load(addend, at) if addend.size else value
                        store(out, at, at_least(value, splat(floor)))
