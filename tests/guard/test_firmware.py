"""The exported C guard, built by a real compiler and run on real bytes."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest
from command import bitflip

FLAGS = "-std=c99", "-O2", "-Wall", "-Wextra", "-pedantic", "-Werror", "-shared", "-fPIC"
DAMAGED, WRONG_MODEL = -1, -2

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="There is no C compiler.")


class Device:
    """Its model starts at an odd address."""

    def __init__(self, folder, size, edit=str):
        self.clean = np.random.default_rng(size).integers(0, 256, size, np.uint8)
        self.clean.tofile(folder / "model.bin")
        assert bitflip("guard", "export", folder / "model.bin", "--out", folder).code == 0
        source = folder / "bitflip_guard.c"
        source.write_text(edit(source.read_text()))
        subprocess.run(["cc", *FLAGS, source, "-o", folder / "guard.so"], check=True)
        self.library = ctypes.CDLL(str(folder / "guard.so"))
        self.memory = np.concatenate([[0], self.clean, [0] * 8]).astype(np.uint8)
        self.model = self.memory[1:-8]
        self.arguments = ctypes.c_void_p(self.model.ctypes.data), ctypes.c_size_t(size)

    def flip(self, bits):
        np.bitwise_xor.at(self.model, bits // 8, np.uint8(1) << np.uint8(bits % 8))

    def repair(self):
        return self.library.bitflip_guard_repair(*self.arguments)

    @property
    def is_clean(self):
        return np.array_equal(self.model, self.clean) and not self.memory[-8:].any()


@pytest.mark.parametrize(("size", "flips"), [(1, 8), (64, 512), (4096, 500), (9_003, 10_000)])
def test_every_single_flip_is_repaired(tmp_path, size, flips):
    device = Device(tmp_path, size)
    assert device.repair() == 0
    for bit in np.linspace(0, 8 * size - 1, flips).astype(int):
        device.flip(bit)
        assert (device.repair(), device.is_clean) == (1, True)


def test_bursts_are_repaired_and_no_wrong_repair_is_a_success(tmp_path):
    device, random, results = Device(tmp_path, 5000), np.random.default_rng(0), []
    for start in range(32_700, 32_800, 7):
        device.flip(start + np.arange(32))
        assert (device.repair(), device.is_clean) == (32, True)
    for count in random.integers(2, 30, 1000):
        device.flip(random.choice(8 * 4096, count, replace=False))
        before = device.model.copy()
        results.append(device.repair())
        assert results[-1] == (count if device.is_clean else DAMAGED)
        assert device.is_clean or np.array_equal(device.model, before)
        device.model[:] = device.clean
    assert 100 < results.count(DAMAGED) < 900
    device.flip(32 * np.arange(4))  # These leave every parity as it was.
    assert device.repair() == DAMAGED


def test_slices_and_wrong_arguments(tmp_path):
    device, cursor = Device(tmp_path, 9000), ctypes.c_size_t(0)
    device.flip(np.array([8 * 4096, 8 * 8999, 8 * 8999 + 1]))
    step = device.library.bitflip_guard_repair_slice
    assert [step(*device.arguments, ctypes.byref(cursor)) for _ in range(3)] == [0, 1, 2]
    assert (cursor.value, device.is_clean) == (0, True)
    assert step(*device.arguments, None) == WRONG_MODEL
    device.arguments = device.arguments[0], ctypes.c_size_t(8999)
    assert device.repair() == WRONG_MODEL


def test_a_flip_in_the_tables_own_hash_blocks_no_repair(tmp_path):
    device = Device(tmp_path, 100, lambda source: source.replace("{{0x", "{{4 ^ 0x"))
    device.flip(np.array(77))
    assert (device.repair(), device.repair(), device.is_clean) == (1, 0, True)


def test_other_files_are_left_alone(tmp_path):
    (model := tmp_path / "model.tflite").write_bytes(b"")
    assert "is empty" in bitflip("guard", "export", model, "--out", tmp_path).err
    model.write_bytes(b"model")
    assert [bitflip("guard", "export", model, "--out", tmp_path).code for _ in range(2)] == [0, 0]
    (tmp_path / "bitflip_guard.c").write_text("mine")
    assert bitflip("guard", "export", model, "--out", tmp_path).code == 2
    assert (tmp_path / "bitflip_guard.c").read_text() == "mine"
