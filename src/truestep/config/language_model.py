"""The settings that SFT and DPO have alike."""

from dataclasses import dataclass
from typing import Any, Literal

from truestep.config import peers
from truestep.config.training import RunArguments
from truestep.config.values import setting

_PEERS = {
    **peers.without_effect("rows are tokenised in this process", "dataset_num_proc"),
    **peers.without_effect(
        "`layout` decides how sequences are batched", "pad_to_multiple_of", "pad_token", "padding_free"
    ),
    **peers.only("`max_length` bounds the whole sequence", max_seq_length=(), max_prompt_length=()),
}


@dataclass(kw_only=True)
class LanguageModelArguments(RunArguments):
    """What SFT and DPO add alike."""

    peer_settings = peers.RUN | _PEERS

    bf16: bool | None = setting(None, "Compute in bfloat16. Unset: where the device is fast at it.")
    logging_steps: float = setting(10, "Steps between logs; below 1, a share of all steps.", above=0)
    model_init_kwargs: dict[str, Any] | None = setting(None, "Passed to `from_pretrained`, for a model given by name.")
    trust_remote_code: bool = setting(False, "Allow the model's repository to run its own code.")
    max_length: int | None = setting(1024, "Cut sequences to this many tokens; None cuts nothing.", least=2)
    truncation_mode: Literal["keep_start", "keep_end"] = setting("keep_start", "Which end of a long sequence stays.")
    layout: Literal["auto", "tree", "packed", "padded"] = setting(
        "auto", "How sequences are batched; never changes the step. `auto` takes the fastest that suits the model."
    )
    max_tokens_per_micro_batch: int | None = setting(
        None, "Tokens in one forward pass; never changes the step. Unset: at most what the batch size implies.", least=1
    )
