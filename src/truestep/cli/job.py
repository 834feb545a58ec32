"""What a command that trains is asked to do, and with which model."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from truestep.compat.datasets import OF_BUFFERS, DatasetMixtureConfig
from truestep.compat.model_config import ModelSettings
from truestep.config.language_model import LanguageModelArguments
from truestep.config.values import setting
from truestep.errors import InputError


@dataclass(kw_only=True)
class ModelFlags(ModelSettings):
    _upstream_settings = {**ModelSettings._upstream_settings, **OF_BUFFERS}  # noqa: RUF012

    dtype: Literal["auto", "bfloat16", "float16", "float32"] | None = setting(
        None,
        "To load the weights in. Unset: float32, but under bf16 the frozen ones in bfloat16. "
        "`ModelConfig` defaults to float32.",
    )
    device_map: dict[str, Any] | str | None = setting(None, "Load straight onto one device; `auto` is this process's.")

    def added_to(self, model_init_kwargs: dict[str, Any] | None) -> dict[str, Any] | None:
        """Return `model_init_kwargs` with the flags that `from_pretrained` takes."""
        flags = {name: getattr(self, name) for name in ("dtype", "attn_implementation", "device_map")}
        own = {key: it for key, it in ({"revision": self.model_revision} | flags).items() if it is not None}
        given = model_init_kwargs or {}
        if twice := [key for key, value in own.items() if given.get(key, value) != value]:
            raise InputError(f"model_init_kwargs has another {' and '.join(twice)} than the setting for it. Give one.")
        return given | own if own else model_init_kwargs

    def _conflicts(self) -> Iterator[str]:
        yield from super()._conflicts()
        yield from self._idle_without("use_peft")
        yield from self._idle_without("load_in_4bit")


@dataclasses.dataclass
class Job:
    command: str
    settings: LanguageModelArguments
    lora: ModelFlags
    mixture: DatasetMixtureConfig
    verifies: bool
    processes: int
    """How many the job runs on, whether or not they have been started."""
    model: str = setting("", "Hub name or folder of the model. Required.")
    data: str | list[str] = setting("", "Files, folders, globs or a hub dataset to train on. Required.")
    eval_data: str | list[str] | None = setting(None, "The same to evaluate on, at least once after training.")
    eval_fraction: float | None = setting(None, "Share of `data` to hold out and evaluate on.", above=0, below=1)
    dataset_config: str | None = setting(None, "The configuration of a hub dataset.")
    dataset_train_split: str | None = setting(None, "The split of a hub or saved dataset to train on. Unset: train.")
    dataset_test_split: str | None = setting(None, "The split to evaluate on, of `eval_data` or else of `data`.")
    dataset_streaming: bool = setting(False, "Read a hub dataset as the steps reach it. Needs `max_steps`.")
    ref_model: str | None = setting(None, "Hub name or folder of the reference. Unset: the model as it starts.")
    reward_funcs: list[str] | None = setting(
        None,
        "Rewards, each as file.py:name, package.module.name, a reward model, or a built-in: final_number, "
        "\"final_number('column')\", \"pattern('regex')\" or 'length(tokens)'.",
    )
    reward_model_name_or_path: str | None = setting(None, "Hub name or folder of a reward model, as the first reward.")
    nproc_per_node: int | Literal["auto"] | None = setting(
        None, "Processes to start on this host, one to a GPU. `auto` is one for each GPU.", least=1
    )

    @property
    def rewards(self) -> list[str]:
        return [*filter(None, [self.reward_model_name_or_path]), *(self.reward_funcs or ())]

    def run(self) -> int:
        from truestep.cli.inputs import check_limits

        check_limits(self)
        from truestep.cli.train import train  # late, as in every command, so that `--help` does not wait for torch

        return train(self)
