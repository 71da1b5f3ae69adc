"""A guard that is saved at build time, forked into workers, and scrubs beside slow code."""

import subprocess
import sys
import threading
import time

import pytest
import torch
from torch import nn

import bitflip as bf
from bitflip.guard import scrubber, state

FORKS_AT_THE_WORST_MOMENT = """
import os, signal, threading, time
import torch
import bitflip as bf

model = torch.nn.Linear(8, 3)
guard, inside = bf.Guard(model), threading.Event()
scrubber = bf.Scrubber(guard)

def hold():
    with guard.updating("bias"), scrubber._patrol.turn():
        inside.set()
        time.sleep(60)

scrubber.start()
threading.Thread(target=hold, daemon=True).start()
inside.wait()
if not os.fork():
    signal.alarm(20)
    model.weight.data.view(torch.int32)[0, 5] ^= 1 << 30
    print(guard.repair() == [("weight", 5, 30)], flush=True)
    bf.scan(model, lambda _: 1.0, flips=[("bias", 0, 0)])
    model.bias.data.view(torch.int32)[1] ^= 1
    with scrubber:
        while not scrubber.counters["repaired_flips"]:
            time.sleep(0.01)
    os._exit(0)
print(os.wait()[1], flush=True)
os._exit(0)
"""


def flip(tensor, index, bit):
    tensor.data.view(torch.int32)[index] ^= 1 << bit


def test_a_worker_that_was_forked_while_another_thread_held_the_locks():
    command = [sys.executable, "-c", FORKS_AT_THE_WORST_MOMENT]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, check=False)
    assert done.stdout.split() == ["True", "0"], done.stderr


@pytest.mark.parametrize("is_the_callback", [True, False])
def test_slow_work_does_not_put_the_scrubber_to_sleep(monkeypatch, is_the_callback):
    model, repairs = nn.Linear(8, 3), threading.Semaphore(0)
    guard, clock, slow = bf.Guard(model), time.thread_time, []
    monkeypatch.setattr(time, "thread_time", lambda: clock() + sum(slow))
    monkeypatch.setattr(scrubber, "LONGEST_REST_SECONDS", 1000 if is_the_callback else 0.1)
    if not is_the_callback:
        examine = guard._examine
        guard._examine = lambda *args, **options: slow.append(9) or examine(*args, **options)

    def on_repair(flips):
        slow.append(9 * is_the_callback)
        repairs.release()

    with bf.Scrubber(guard, on_repair=on_repair, budget=0.1):
        for index in range(2):
            flip(model.bias, index, 30)
            assert repairs.acquire(timeout=30)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 70, 30), nn.BatchNorm2d(70))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_saved_guard_repairs_flips_from_before_it_was_loaded(tmp_path, layout):
    built = bf.Guard(network(), ignore="*.running_*")
    built.save(path := tmp_path / "net.guard")
    built.save(path)
    served = network().to(memory_format=layout)
    served[1].running_mean += 1
    flip(served[0].weight, (1, 2, 0, 3), 30)
    guard = bf.Guard.load(served, path)
    assert guard.repair() == [("0.weight", 2700 + 1800 + 3, 30)]
    assert torch.equal(served[0].weight, network()[0].weight)
    assert guard.nbytes == built.nbytes


def test_what_cannot_be_saved_or_loaded(tmp_path, monkeypatch):
    guard, path = bf.Guard(model := nn.Linear(8, 3)), tmp_path / "net.guard"
    with pytest.raises(bf.BitflipError, match="Cannot read"):
        bf.Guard.load(model, path)
    guard.save(path)
    with pytest.raises(bf.BitflipError, match=r"another model: weight was float32\[3, 8\]"):
        bf.Guard.load(nn.Linear(9, 3), path)
    good = path.read_bytes()
    for content in b"", good[:-9], good[:-1] + bytes([good[-1] ^ 1]), good.replace(b"t32", b"t16"):
        path.write_bytes(content)
        with pytest.raises(bf.BitflipError, match="is damaged"):
            bf.Guard.load(model, path)
    with monkeypatch.context() as later:
        later.setattr(state, "VERSION", 2)
        guard.save(path)
    with pytest.raises(bf.BitflipError, match="Upgrade"):
        bf.Guard.load(model, path)
    path.write_text("mine")
    with pytest.raises(bf.BitflipError, match="left as it is"):
        guard.save(path)
    flip(model.bias, 0, 3)
    with pytest.raises(bf.Alarm):
        guard.save(tmp_path / "other.guard")
