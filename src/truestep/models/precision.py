"""Chooses the device and the precision that a model runs in."""

import logging
from dataclasses import dataclass

import torch
from torch import nn

from truestep.config.training import RunArguments
from truestep.distributed.launch import choose_device
from truestep.errors import InputError
from truestep.models.deferred import is_deferred, leading_values
from truestep.models.frozen import CompactLinear, rounded_weights

log = logging.getLogger(__name__)

_CUDNN_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase)
_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16", torch.float64: "fp64"}


@dataclass(frozen=True)
class Precision:
    device: torch.device
    autocast_dtype: torch.dtype | None = None

    def autocast(self, *, caches: bool = True) -> torch.autocast:
        """Without `caches`, a weight is cast anew at each use, and so may be changed between passes."""
        dtype = self.autocast_dtype
        return torch.autocast(self.device.type, dtype, dtype is not None, None if caches else False)


def choose_precision(args: RunArguments) -> Precision:
    device = choose_device(use_cpu=args.use_cpu)
    if args.tf32 is not None:
        _set_tf32(device, is_on=args.tf32)
    if args.fp16:
        return Precision(device, torch.float16)
    if args.bf16 and not has_fast_bf16(device):
        if device.type == "cuda" and not torch.cuda.is_bf16_supported():
            raise InputError("bf16 is set, but this GPU does not support it. Set fp16 instead.")
        log.warning(f"bf16 is set, but this {device.type} device is not known to be fast at it; fp32 may be faster.")
    use_bf16 = has_fast_bf16(device) if args.bf16 is None else args.bf16
    return Precision(device, torch.bfloat16 if use_bf16 else None)


def _set_tf32(device: torch.device, *, is_on: bool) -> None:
    """Switch TF32 for the whole process, as PyTorch has no narrower switch."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0):
        # By the older switches, which keep the newer ones in step. The other way round, reading them raises.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = is_on
    elif is_on:
        log.info(f"tf32 has no effect: this {device.type} device has no TF32.")


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(capabilities.get(name) for name in ("amx_bf16", "avx512_bf16"))


def is_coarse(model: nn.Module, precision: Precision | None = None) -> bool:
    """Tell whether the model rounds far more than fp32 does. Without `precision`, autocast is taken to be off."""
    weights = (it for m in model.modules() if not isinstance(m, CompactLinear) for it in m.parameters(recurse=False))
    is_half = any(weight.is_floating_point() and weight.element_size() < 4 for weight in weights)
    # cuDNN uses TF32 by default.
    uses_cudnn = any(isinstance(m, _CUDNN_LAYERS) and next(m.parameters()).is_cuda for m in model.modules())
    is_half |= getattr(model, "is_quantized", False) or bool(precision and precision.autocast_dtype)
    return is_half or uses_cudnn or torch.backends.cuda.matmul.fp32_precision == "tf32"


def split_tolerance(model: nn.Module, precision: Precision | None = None) -> float:
    """Return the relative gap up to which two computations count as the same."""
    return 5e-2 if is_coarse(model, precision) else 1e-4


def prepare_trained_weights(model: nn.Module, precision: Precision, learning_rate: float) -> None:
    """Check and report the trained weights' dtypes. fp16 becomes fp32, and bf16 stays as the user loaded it."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    if not trained:  # it may be there only to be evaluated
        return
    if precision.autocast_dtype == torch.float16 and any(weight.dtype == torch.bfloat16 for weight in trained):
        raise InputError("fp16 is set, but the trained weights are bf16. Load them in fp32, or set bf16 instead.")
    if in_fp16 := [weight for weight in trained if weight.dtype == torch.float16]:
        for weight in in_fp16:
            weight.data = weight.data.float()
        log.warning("The trained weights were converted from fp16 to fp32: in fp16, the optimizer's state underflows.")

    if learning_rate and (share := _share_too_coarse(trained, learning_rate)) > 0.05:
        log.warning(
            f"The weights are bf16, and an update the size of learning_rate={learning_rate:g} would round away in "
            f"{share:.0%} of them. Load the model in fp32 and set bf16=True to compute in bf16 with fp32 weights."
        )
    weights = " and ".join(sorted({_NAMES.get(weight.dtype, str(weight.dtype)) for weight in trained}))
    autocast = f", {_NAMES[precision.autocast_dtype]} autocast" if precision.autocast_dtype else ""
    log.info(f"{sum(map(torch.numel, trained)):,} trained weights on {precision.device}: {weights}{autocast}.")
    if frozen := sum(map(torch.numel, rounded_weights(model))):
        log.info(f"{frozen:,} frozen weights are held in bf16.")


def _share_too_coarse(weights: list[nn.Parameter], update: float) -> float:
    stuck = 0.0
    for weight in weights:
        if weight.dtype == torch.bfloat16 and weight.numel():
            step = weight.numel() // 4096 + 1
            sample = leading_values(weight) if is_deferred(weight) else weight.detach().flatten()[::step]
            stuck += weight.numel() * ((sample.float() + update).to(sample.dtype) == sample).float().mean().item()
    return stuck / sum(map(torch.numel, weights))
