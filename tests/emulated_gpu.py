"""A stand-in for CUDA. The tensors stay on the CPU, and a note says which would be on the device.

It refuses what CUDA would: an operation on tensors from both sides, and NumPy's view of one on the device. It says
nothing of cuDNN's kernels, of rounding or of speed.
"""

import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CPU, GPU = torch.device("cpu"), torch.device("cuda:0")
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class Emulator:
    def __init__(self):
        self.notes = weakref.WeakKeyDictionary()
        """The side of each storage. It is None for what a kernel made from nothing, which suits either side."""
        self.kernels = 0
        """How many kernels have run on the device."""

    def side(self, tensor):
        return self.notes.get(tensor.untyped_storage(), CPU) if tensor.layout == torch.strided else None

    def note(self, values, side, unless=()):
        known = [own.untyped_storage() for own in unless if own.layout == torch.strided]
        for own in tensors_in(values):
            if own.layout == torch.strided and not any(own.untyped_storage() is other for other in known):
                self.notes[own.untyped_storage()] = side


def tensors_in(values):
    return [own for own in tree_leaves(values) if isinstance(own, Tensor)]


class Kernels(TorchDispatchMode):
    def __init__(self, emulator):
        super().__init__()
        self.emulator = emulator

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        side, name, given = self.emulator.side, func.overloadpacket.__name__, tensors_in((args, kwargs))
        counted = [own for own in given if own.ndim or side(own) == GPU]  # the CPU's single numbers go with anything
        if name == "copy_":
            counted = given[:1]
        elif name in INDEXING and side(args[0]) != CPU:  # the CPU's indices serve a tensor on the device
            counted = [own for own in counted if not any(own is index for index in args[1])]
        elif name.endswith("_") and given and side(given[0]) == CPU:
            counted = [given[0], *counted]
        sides = {side(own) for own in counted} - {None}
        if len(sides) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
        self.emulator.kernels += GPU in sides
        result = func(*args, **kwargs or {})
        self.emulator.note(result, next(iter(sides), None), unless=[own for own in given if side(own)])
        return result


class Calls(TorchFunctionMode):
    def __init__(self, emulator):
        super().__init__()
        self.emulator = emulator

    def __torch_function__(self, func, types, args=(), kwargs=None):
        side, kwargs = self.emulator.side, dict(kwargs or {})
        attribute = getattr(getattr(func, "__self__", None), "__name__", "") if func.__name__ == "__get__" else ""
        if attribute in ("device", "is_cpu", "is_cuda"):
            on_gpu = side(args[0]) == GPU
            return {"device": GPU if on_gpu else CPU, "is_cpu": not on_gpu, "is_cuda": on_gpu}[attribute]
        if func in (Tensor.numpy, Tensor.__array__) and side(args[0]) == GPU:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if func in (Tensor.to, Tensor.cpu):
            return self.moved(func, args, kwargs)
        wanted = kwargs.get("device") and torch.device(kwargs["device"])
        if wanted and wanted.type == "cuda" and func is not torch._C._nn._parse_to:
            if kwargs.get("generator"):
                raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
            self.emulator.note(result := func(*args, **kwargs | {"device": CPU}), GPU)
            return result
        result = func(*args, **kwargs)
        if not tensors_in((args, kwargs)):
            self.emulator.note(result, CPU)
        elif func.__name__ in ("new_tensor", "__deepcopy__"):
            self.emulator.note(result, side(args[0]))
        return result

    def moved(self, func, args, kwargs):
        tensor, side = args[0], self.emulator.side
        like = next(iter(tensors_in(args[1:])), None)
        device, dtype, *_ = (CPU, None) if func is Tensor.cpu else torch._C._nn._parse_to(*args[1:], **without(kwargs))
        target = (side(like) or CPU) if like is not None else device and (GPU if device.type == "cuda" else CPU)
        crosses = bool(target) and target != side(tensor)
        result = tensor.to(dtype or tensor.dtype, copy=kwargs.get("copy", False))
        return Crossing.apply(result, self.emulator, target) if crosses else result


def without(kwargs):
    return {key: value for key, value in kwargs.items() if key != "copy"}


class Crossing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, emulator, target):
        ctx.back = emulator, emulator.side(tensor)
        emulator.note(result := tensor.clone(), target)
        return result

    @staticmethod
    def backward(ctx, grad):
        return Crossing.apply(grad, *ctx.back), None, None


@contextmanager
def emulated_gpu():
    answers = {"is_available": True, "device_count": 1, "current_device": 0, "manual_seed": None, "synchronize": None}
    answers |= {"get_rng_state": None, "set_rng_state": None, "device": nullcontext(), "is_bf16_supported": True}
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(patch.object(torch.cuda, name, lambda *_, answer=answer, **__: answer))
        stack.enter_context(Kernels(emulator := Emulator()))
        stack.enter_context(Calls(emulator))
        yield emulator
