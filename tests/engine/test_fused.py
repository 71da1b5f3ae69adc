"""Our convolutions against torch's, alone and in a scan, on one thread and on several."""

import threading

import numpy as np
import pytest
import torch
from reference import assert_equals_plain_loop, logits_of
from torch import nn

import bitflip as bf
from bitflip.engine.graph import direct, fused, winograd
from bitflip.engine.threads import for_each
from bitflip.zoo.resnet import ResidualBlock


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("has_addend", [False, True])
@pytest.mark.parametrize(
    ("images", "height", "width", "inputs", "outputs"),
    [(1, 1, 1, 16, 16), (3, 8, 8, 16, 32), (2, 7, 13, 48, 16), (13, 4, 3, 32, 64)],
)
def test_a_convolution(images, height, width, inputs, outputs, has_addend):
    x, weight = torch.randn(images, inputs, height, width), torch.randn(outputs, inputs, 3, 3)
    bias, addend = torch.randn(outputs), torch.randn(images, height, width, outputs)
    expected = nn.functional.conv2d(x.double(), weight.double(), bias.double(), padding=1)
    expected = expected.permute(0, 2, 3, 1)
    expected = (expected + addend).relu() if has_addend else expected
    out = np.full(expected.shape, np.nan, np.float32)
    winograd.convolve(
        x.permute(0, 2, 3, 1).contiguous().numpy(),
        winograd.transformed_filters(weight),
        bias.numpy(),
        addend.numpy() if has_addend else fused.NO_ADDEND,
        0.0 if has_addend else -np.inf,
        out,
    )
    np.testing.assert_allclose(out, expected, rtol=0, atol=2e-5 * float(expected.abs().max()))


@pytest.mark.parametrize(
    ("taps", "strides", "padding"),
    [
        ((1, 1), (2, 2), (0, 0, 0, 0)),
        ((3, 3), (2, 2), (0, 1, 0, 1)),
        ((2, 5), (3, 1), (2, 1, 1, 0)),
    ],
)
def test_a_direct_convolution(taps, strides, padding):
    x, weight, bias = torch.randn(5, 32, 7, 9), torch.randn(48, 32, *taps), torch.randn(48)
    padded = nn.functional.pad(x, padding).double()
    expected = nn.functional.conv2d(padded, weight.double(), bias.double(), strides)
    expected = expected.permute(0, 2, 3, 1)
    addend, out = torch.randn(expected.shape), np.full(expected.shape, np.nan, np.float32)
    x, filters = x.permute(0, 2, 3, 1).contiguous().numpy(), direct.packed_filters(weight)
    steps = *strides, padding[2], padding[0]
    direct.convolve(steps, x, filters, bias.numpy(), addend.numpy(), 0.0, out)
    np.testing.assert_allclose(out, (expected + addend).relu(), rtol=0, atol=2e-4)


def test_only_an_output_overflows():
    x, weight = 3e38 * torch.rand(1, 8, 8, 16), torch.randn(16, 16, 3, 3) / 11
    expected = nn.functional.conv2d(x.permute(0, 3, 1, 2).double(), weight.double(), padding=1)
    expected, out = expected.permute(0, 2, 3, 1).float().numpy(), np.empty(x.shape, np.float32)
    filters, bias = winograd.transformed_filters(weight), np.zeros(16, np.float32)
    winograd.convolve(x.numpy(), filters, bias, fused.NO_ADDEND, -np.inf, out)
    assert 0 < np.isinf(expected).mean() < 0.1
    np.testing.assert_allclose(out, expected, rtol=0, atol=1e34)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("kernel", [winograd, direct])
def test_a_scan_through_fused_blocks_equals_the_plain_loop(monkeypatch, kernel):
    layers = [nn.Conv2d(2, 16, 1), nn.ReLU(), ResidualBlock(16, 16), ResidualBlock(16, 16)]
    for padding in (0, 1, 2, 1), (1, 0, 0, 1):
        layers += [nn.ZeroPad2d(padding), nn.Conv2d(16, 16, 3, stride=2), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 4))
    inputs, calls, convolve = torch.randn(24, 2, 8, 8), [], kernel.convolve
    model(inputs)  # Gives the batch norms statistics of their own.
    model.eval()[-1].bias.data -= logits_of(model, inputs).mean(0)
    labels = logits_of(model, inputs).argmax(1)
    monkeypatch.setattr(kernel, "convolve", lambda *args: calls.append(convolve(*args)))
    names = ["0.weight", "2.conv1.weight", "2.bn2.bias", "3.conv1.weight"]
    flips = [(name, at, bit) for name in names for at in (1, 7) for bit in (22, 24, 26, 30, 31)]
    run = bf.scan(model, bf.Classification(inputs, labels), flips=flips, method="exact")
    expected = assert_equals_plain_loop(run.table, model, inputs, labels)
    assert 0 < expected["critical"].mean() < 1
    assert len(calls) > 4  # So many only check the blocks against the clean model.


@pytest.mark.usefixtures("two_threads")
def test_threads_share_the_items_and_pass_on_an_error():
    seen, both = [], threading.Barrier(2, timeout=30)

    def work(item):
        both.wait()
        seen.append((item, torch.get_num_threads(), torch.is_inference_mode_enabled()))

    with torch.inference_mode():
        for_each(work, range(20))
    assert sorted(seen) == [(item, 1, True) for item in range(20)]
    assert torch.get_num_threads() == 2
    with pytest.raises(ZeroDivisionError):
        for_each(lambda item: 1 / (item - 9), range(50))
