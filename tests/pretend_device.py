"""Main memory that keeps a GPU's rules, to find on any machine the code that would break on one.

It refuses operations across devices, NumPy views and float64, as Apple's GPUs do. It cannot show
how real kernels round, or what they lack.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily
from torch.utils._pytree import tree_leaves, tree_map

from bitflip.engine.graph.capture import capture as real_capture

DEVICE = torch.device("mps", 0)
INDEXING = {"__getitem__", "__setitem__", "index", "index_put", "index_put_"}
ANY_DEVICE = {"copy_", "set_", "__set__", "__get__", "is_set_to", "view_as", "expand_as"}


def is_there(tensor):
    return getattr(tensor.untyped_storage(), "is_there", False)


def _is_real(value):
    return type(value) in (torch.Tensor, torch.nn.Parameter) and not torch._is_functional_tensor(
        value
    )


def _names_it(value):
    return isinstance(value, torch.device | str) and str(value).startswith("mps")


class PretendDevice(TorchFunctionMode):
    operations = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = getattr(function, "overloadpacket", function).__name__
        given = tree_leaves((args, kwargs))
        tensors = [value for value in given if _is_real(value)]
        there = [tensor for tensor in tensors if is_there(tensor)]
        asked = any(map(_names_it, given))
        if function is torch.device or not (there or asked):
            return function(*args, **kwargs)
        if name == "__get__" and function.__self__.__name__ in ("device", "is_cpu"):
            return DEVICE if function.__self__.__name__ == "device" else False
        args, kwargs = tree_map(lambda v: "cpu" if _names_it(v) else v, (args, kwargs))
        if name in ("numpy", "__array__"):
            raise TypeError("A tensor on the device cannot be seen by NumPy.")

        stays = True
        if name in ("to", "cpu", "as_tensor") and tensors:
            leaves = name == "cpu" or any(str(v) == "cpu" for v in given if not torch.is_tensor(v))
            leaves |= len(tensors) == 2 and not is_there(tensors[1])
            result, stays = function(*args, **kwargs), not leaves
            result = result.clone() if is_there(tensors[0]) != stays else result
        else:
            others = [tensor for tensor in tensors if tensor.ndim and not is_there(tensor)]
            if name in INDEXING and is_there(tensors[0]):
                others = [t for t in others if t.is_floating_point() and name != "__setitem__"]
            if there and others and name not in ANY_DEVICE:
                raise RuntimeError(f"{name} was given tensors on two devices.")
            result = function(*args, **kwargs)
            stays = name not in ("copy_", "set_")
        self.operations += 1
        for tensor in filter(_is_real, tree_leaves(result) if stays else ()):
            if tensor.dtype == torch.float64:
                raise TypeError(f"{name} made float64, which the device lacks.")
            tensor.untyped_storage().is_there = True
        return result


@contextmanager
def pretending():
    def capture(backend, *others):
        """torch's exporter would build its stand-ins on the real device."""
        with patch.object(backend, "device", torch.device("cpu")), _pop_mode_temporarily():
            return real_capture(backend, *others)

    with (
        patch("bitflip.backends.devices.devices_of_type", lambda kind: 1),
        patch("bitflip.engine.graph.captured.capture", capture),
        PretendDevice() as mode,
    ):
        yield
    assert mode.operations
