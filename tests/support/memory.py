"""Counting the memory that tensors take."""

import ctypes
import gc
import mmap
import re
import weakref
from collections import Counter
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_M_MMAP_THRESHOLD, _PR_SET_THP_DISABLE = -3, 41
_ORDINARY = (torch.Tensor, torch.nn.Parameter)


class LiveBytes(TorchDispatchMode):
    """The most bytes that the results of this thread's operations have held at once."""

    def __init__(self):
        super().__init__()
        self.peak, self._sizes = 0, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for tensor in tree_leaves(result) if not func.is_view else ():
            if (
                type(tensor) in _ORDINARY
                and not tensor.is_meta
                and id(it := tensor.untyped_storage()) not in self._sizes
            ):
                self._sizes[id(it)] = it.nbytes()
                weakref.finalize(it, self._sizes.pop, id(it))
                self.peak = max(self.peak, sum(self._sizes.values()))
        return result


def copies_of(shape):
    """How many tensors of that shape are in memory, by dtype."""
    gc.collect()
    found = [it for it in gc.get_objects() if type(it) in _ORDINARY and it.shape == shape and not it.is_meta]
    return Counter({it.data_ptr(): it.dtype for it in found}.values())


def peak_growth(function):
    """Its result, and by how many bytes the process's resident memory, mapped files included, rose at most.

    For a child process, since it changes the allocator for good.
    """

    def status(name):
        return 1024 * int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    libc = ctypes.CDLL(None)  # or what the allocator keeps of freed tensors would count
    libc.mallopt(_M_MMAP_THRESHOLD, 2**16)
    libc.prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))  # a huge page counts 2 MB for one byte
    _use_up_the_free_heap(libc)
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    before = status("VmRSS")
    return function(), status("VmHWM") - before


def _use_up_the_free_heap(libc):
    """A tensor that fits a gap that earlier tests left is put there, and stays resident when it is freed."""
    libc.malloc.restype = ctypes.c_void_p
    while libc.malloc(2**16) % mmap.PAGESIZE != 16 or libc.malloc(2**16) % mmap.PAGESIZE != 16:
        pass  # until two blocks in a row have a mapping of their own, and so start just after its header
