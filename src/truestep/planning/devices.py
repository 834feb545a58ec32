"""The device that a run is planned for: this process's, or a GPU that is only named."""

import re
from dataclasses import dataclass

import psutil  # type: ignore[import-untyped]
import torch

from truestep.config.training import RunArguments
from truestep.distributed.launch import choose_device
from truestep.engine.footprint import free_bytes
from truestep.errors import InputError, suggestion
from truestep.models.precision import Precision, choose_precision

GIGABYTES = {
    **{"t4": 16, "v100": 32, "v100-16gb": 16, "l4": 24, "a10": 24, "a40": 48, "a6000": 48, "l40s": 48},
    **{"a100": 80, "a100-40gb": 40, "h100": 80, "h200": 141, "b200": 180},
    **{"rtx3090": 24, "rtx4090": 24, "rtx5090": 32},
}
_WITHOUT_BF16 = ("t4", "v100", "v100-16gb")
_USABLE = 0.9  # the rest is for the allocator's gaps, and on a GPU for CUDA's own


@dataclass(frozen=True)
class Device:
    name: str
    bytes: int
    """What one process can have."""
    precision: Precision
    """That of the run. A GPU that is not here stands as the meta device, which takes a GPU's path."""
    count: int | None = None
    """How many of this GPU are here."""

    @property
    def usable_bytes(self) -> int:
        return round(_USABLE * self.bytes)

    @property
    def is_cpu(self) -> bool:
        return self.precision.device.type == "cpu"

    @property
    def is_present(self) -> bool:
        return self.precision.device.type != "meta"


def device_for(name: str | None, args: RunArguments, processes: int) -> Device:
    """Find the device that `name` means: a GPU's name, a size such as `24GB`, or by default the run's own."""
    own, key = choose_device(use_cpu=args.use_cpu), re.sub(r"[\s_]", "", name or "").lower()
    if name is None or key == own.type or _is_here(key, own):
        return _present(choose_precision(args), processes)
    if key == "cpu":
        raise InputError(f"--device cpu: the run would take this machine's {own.type} device. Give --use_cpu.")
    if args.use_cpu:
        raise InputError(f"--device {name} names a GPU, but use_cpu is set. Give one of the two.")
    if size := re.fullmatch(r"(\d{1,5}(?:\.\d+)?)g(i?)b", key):
        name, total = f"a GPU of {size[1]} G{size[2]}B", float(size[1]) * (2**30 if size[2] else 1e9)
    elif key in GIGABYTES:
        name, total = key.upper(), GIGABYTES[key] * 1e9
    else:
        known = f"Give a size such as 24GB, or one of {', '.join(GIGABYTES)}."
        raise InputError(f"--device {name!r} is not known.{suggestion(key, GIGABYTES)} {known}")
    has_bf16 = key not in _WITHOUT_BF16
    if args.bf16 and not has_bf16:
        raise InputError(f"bf16 is set, but a {name} has no fast bf16. Set fp16 instead.")
    half = torch.float16 if args.fp16 else torch.bfloat16 if has_bf16 and args.bf16 is not False else None
    return Device(name, round(total), Precision(torch.device("meta"), half))


def process_bytes() -> int:
    return psutil.Process().memory_info().rss


def _is_here(key: str, own: torch.device) -> bool:
    if own.type != "cuda" or key not in GIGABYTES:
        return False
    found = torch.cuda.get_device_properties(own)
    words = re.findall(r"(?:rtx)?[a-z]?\d+[a-z]?", found.name.lower().replace("rtx ", "rtx"))
    return key.partition("-")[0] in words and abs(found.total_memory / 1e9 / GIGABYTES[key] - 1) < 0.1


def _present(precision: Precision, processes: int) -> Device:
    device, free = precision.device, free_bytes(precision.device)
    if device.type == "cpu":
        return Device("this CPU", (free + process_bytes()) // processes, precision)
    if device.type == "cuda":
        return Device(torch.cuda.get_device_name(device), free, precision, torch.cuda.device_count())
    return Device(device.type, free, precision, 1)
