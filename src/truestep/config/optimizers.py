"""The optimizers that `optim` names, and the options that `optim_args` gives them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from truestep.distributed.launch import process_count
from truestep.errors import InputError, attempt

if TYPE_CHECKING:
    from truestep.config.training import RunArguments

OF_ADAM = ("adam_beta1", "adam_beta2", "adam_epsilon")


class Kind(NamedTuple):
    path: str
    """The module and the class."""
    reads: tuple[str, ...] = ()
    """The settings that it is given, besides the learning rate and its groups' weight decay."""
    options: Mapping[str, Any] = {}
    package: str = ""
    """What to install, unless truestep depends on it."""
    low_rank: Mapping[str, Any] = {}
    """The options of the group of `optim_target_modules`."""


def _bitsandbytes(family: str, reads: tuple[str, ...], *names: str) -> Iterator[tuple[str, Kind]]:
    for name in names:
        bits = 8 if name.endswith("8bit") else 32
        options = {"optim_bits": bits} | ({} if family == "RMSprop" else {"is_paged": name.startswith("paged")})
        yield name, Kind(f"truestep.engine.eight_bit.{family}{bits}bit", reads, options, "bitsandbytes")


_SCHEDULED = {"scale_parameter": False, "relative_step": False}  # Adafactor at the schedule's rate, not its own
_GALORE = {"rank": 128, "update_proj_gap": 200, "scale": 0.25, "proj_type": "std"}
_APOLLO = _GALORE | {"scale": 1.0, "proj": "random", "scale_type": "channel"}
_ANY_PRECISION = {"momentum_dtype": "float32", "variance_dtype": "float32", "compensation_buffer_dtype": "bfloat16"}
_DECAYING_ADAM = (*OF_ADAM, "weight_decay")

OPTIMIZERS = {
    "adamw_torch_fused": Kind("torch.optim.AdamW", OF_ADAM, {"fused": True}),
    "adamw_torch": Kind("torch.optim.AdamW", OF_ADAM),
    "sgd": Kind("torch.optim.SGD"),
    "adagrad": Kind("torch.optim.Adagrad"),
    "rmsprop": Kind("torch.optim.RMSprop"),
    "adafactor": Kind("transformers.Adafactor", (), _SCHEDULED),
    **dict(_bitsandbytes("AdamW", OF_ADAM, "adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "paged_adamw_32bit")),
    **dict(_bitsandbytes("Lion", OF_ADAM[:2], "lion_8bit", "lion_32bit", "paged_lion_8bit", "paged_lion_32bit")),
    **dict(_bitsandbytes("RMSprop", (), "rmsprop_bnb", "rmsprop_bnb_8bit", "rmsprop_bnb_32bit")),
    **dict(
        _bitsandbytes("AdEMAMix", OF_ADAM, "ademamix", "ademamix_8bit", "paged_ademamix_8bit", "paged_ademamix_32bit")
    ),
    "schedule_free_adamw": Kind(
        "schedulefree.AdamWScheduleFree", (*_DECAYING_ADAM, "warmup_steps"), {}, "schedulefree"
    ),
    "schedule_free_radam": Kind("schedulefree.RAdamScheduleFree", _DECAYING_ADAM, {}, "schedulefree"),
    "schedule_free_sgd": Kind("schedulefree.SGDScheduleFree", ("weight_decay", "warmup_steps"), {}, "schedulefree"),
    "galore_adamw": Kind("galore_torch.GaLoreAdamW", (), {"no_deprecation_warning": True}, "galore-torch", _GALORE),
    "galore_adafactor": Kind("galore_torch.GaLoreAdafactor", (), _SCHEDULED, "galore-torch", _GALORE),
    "apollo_adamw": Kind(
        "apollo_torch.APOLLOAdamW", OF_ADAM, {"no_deprecation_warning": True}, "apollo-torch", _APOLLO
    ),
    "adamw_torch_4bit": Kind("torchao.optim.AdamW4bit", OF_ADAM, {"block_size": 256}, "torchao"),
    "adamw_torch_8bit": Kind("torchao.optim.AdamW8bit", OF_ADAM, {"block_size": 256}, "torchao"),
    "stable_adamw": Kind("optimi.StableAdamW", _DECAYING_ADAM, {}, "torch-optimi"),
    "grokadamw": Kind("grokadamw.GrokAdamW", (), {}, "grokadamw"),
    "adamw_anyprecision": Kind("torchdistx.optimizers.AnyPrecisionAdamW", OF_ADAM, _ANY_PRECISION, "torchdistx"),
}
_OF_SHARDS = ("adamw_torch_fused", "adamw_torch", "sgd", "adagrad", "rmsprop")

_IN_THE_BACKWARD_PASS = "it updates the weights inside each backward pass, so a step could be neither split nor checked"
REFUSED = {
    **dict.fromkeys(("lomo", "adalomo", "galore_adamw_8bit_layerwise"), _IN_THE_BACKWARD_PASS),
    **{
        f"{name}_layerwise": f"{_IN_THE_BACKWARD_PASS}; use {name!r}"
        for name in ("galore_adamw", "galore_adafactor", "apollo_adamw")
    },
    "galore_adamw_8bit": "galore-torch gives this version of bitsandbytes the wrong arguments; use 'galore_adamw'",
    **dict.fromkeys(("adamw_torch_xla", "adamw_torch_npu_fused"), "truestep does not train on that device"),
}


def optimizer_conflicts(args: "RunArguments") -> Iterator[str]:
    kind, optim, problems = OPTIMIZERS[args.optim], f"optim={args.optim!r}", list[str]()
    attempt(problems, optim_options, args.optim_args)
    yield from problems
    if args._shards and process_count() > 1 and args.optim not in _OF_SHARDS:
        yield f"{optim} cannot update weights that fsdp has sharded. Use 'adamw_torch', or unset fsdp."
    if kind.low_rank and not args.optim_target_modules:
        yield f"{optim} needs optim_target_modules, such as `all-linear`."
    if "warmup_steps" in kind.reads and 0 < args.warmup_steps < 1:
        yield f"{optim} warms up by itself, and needs warmup_steps as a number of steps."


def optim_options(given: str | Mapping[str, Any] | None) -> dict[str, Any]:
    """Read `optim_args`, such as `momentum=0.9, nesterov=True`."""
    if not isinstance(given, str):
        return dict(given or {})
    pairs = [part.split("=") for part in given.replace(" ", "").split(",") if part]
    if not all(len(pair) == 2 and pair[0].isidentifier() for pair in pairs):
        raise InputError("optim_args must be of the form `name=value, name=value`.")
    return {name: _value_of(text) for name, text in pairs}


def _value_of(text: str) -> object:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return {"true": True, "yes": True, "false": False, "no": False, "none": None}.get(text.lower(), text)
