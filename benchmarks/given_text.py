"""TRL's two trainers for distillation, made to train on the rows' own answers and not on the student's samples."""

import datasets
import trl
from trl.experimental.gkd import GKDConfig, GKDTrainer


def distiller(student, teacher, texts, settings, **more):
    """`texts` has the tokens of each prompt and its answer. `lmbda=0` among the settings picks the older trainer."""
    settings = {name: it for name, it in settings.items() if name not in ("max_length", "teacher_model_name_or_path")}
    settings["teacher_model_init_kwargs"] = {"dtype": "bfloat16" if settings["bf16"] else "float32"}  # as in truestep
    if "lmbda" in settings:
        rows = [
            {"prompt": "", "input_ids": prompt + answer, "completion_mask": [0] * len(prompt) + [1] * len(answer)}
            for prompt, answer in texts
        ]
        args = GKDConfig(**{"beta": 1.0, "max_length": None} | settings)
        return GKDTrainer(student, teacher, args, train_dataset=datasets.Dataset.from_list(rows), **more)

    class OnGivenText(trl.DistillationTrainer):
        def _generate(self, prompts):
            return *map(list, zip(*(texts[int(it)] for it in prompts), strict=True)), None, None, []

    numbers = datasets.Dataset.from_list([{"prompt": str(number)} for number in range(len(texts))])
    return OnGivenText(student, teacher, trl.DistillationConfig(shuffle_dataset=False, **settings), numbers, **more)


def tokens_of(row, tokenizer):
    """A chat's prompt and its answer."""
    prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
    return prompt, tokenizer.apply_chat_template(row["prompt"] + row["completion"])["input_ids"][len(prompt) :]
