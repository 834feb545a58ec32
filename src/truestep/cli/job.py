"""What `truestep sft` and `truestep dpo` are asked to do."""

import dataclasses

from truestep.cli.model_flags import ModelFlags
from truestep.compat.datasets import DatasetMixtureConfig
from truestep.config.language_model import LanguageModelArguments
from truestep.config.values import setting


@dataclasses.dataclass
class Job:
    command: str
    settings: LanguageModelArguments
    lora: ModelFlags
    mixture: DatasetMixtureConfig
    verifies: bool
    model: str = setting("", "Hub name or folder of the model. Required.")
    data: str | list[str] = setting("", "Files, folders, globs or a hub dataset to train on. Required.")
    eval_data: str | list[str] | None = setting(None, "The same to evaluate on, at least once after training.")
    eval_fraction: float | None = setting(None, "Share of `data` to hold out and evaluate on.", above=0, below=1)
    dataset_config: str | None = setting(None, "The configuration of a hub dataset.")
    dataset_train_split: str | None = setting(None, "The split of a hub or saved dataset to train on. Unset: train.")
    dataset_test_split: str | None = setting(None, "The split to evaluate on, of `eval_data` or else of `data`.")
    dataset_streaming: bool = setting(False, "Read a hub dataset as the steps reach it. Needs `max_steps`.")
    ref_model: str | None = setting(None, "Hub name or folder of the reference. Unset: the model as it starts.")
