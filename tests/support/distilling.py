"""Distillation from its paper in plain torch, TRL's trainers on given text, and a short way to build truestep's."""

import copy
import inspect

import torch

from support.models import tiny_model
from support.oracle import flat_gradient
from support.runs import NO_CHECKPOINTING, PLAIN, GradientWatcher, history
from support.text import token_rows, tokenizer
from truestep import DistillationConfig, DistillationTrainer

ROWS = token_rows("sft", 9)


def tiny_teacher(family="llama", **changes):
    """Wider and deeper than the student."""
    sizes = {"hidden_size": 48, "num_hidden_layers": 3} if family == "llama" else {}
    return tiny_model(family, seed=1, **sizes | changes)


def plain_divergences(student, teacher, row, beta, temperature):
    """Equation 1 of Agarwal et al. 2024 at each trained token, in fp64 and from probabilities."""
    ids, is_trained = torch.tensor([row["input_ids"]]), torch.tensor(row["labels"][1:]) != -100
    ours = student(input_ids=ids, use_cache=False).logits[0, :-1][is_trained]
    with torch.no_grad():
        theirs = teacher(input_ids=ids, use_cache=False).logits[0, :-1][is_trained]
    width = min(ours.shape[1], theirs.shape[1])
    q, p = ((it[:, :width].double() / temperature).softmax(dim=1) for it in (ours, theirs))

    def kl(a, b):
        return (a * (a / b).log()).sum(dim=1)

    m = beta * p + (1 - beta) * q
    divergences = kl(p, q) if beta == 0 else kl(q, p) if beta == 1 else beta * kl(p, m) + (1 - beta) * kl(q, m)
    return divergences * row.get("w", 1), -(q * q.log()).sum(dim=1)


def plain_step(student, teacher, rows=ROWS, beta=1.0, temperature=1.0):
    """The loss, the mean entropy and the gradient."""
    student = copy.deepcopy(student)
    by_row = [plain_divergences(student, teacher, row, beta, temperature) for row in rows]
    loss, entropy = (torch.cat(it).mean() for it in zip(*by_row, strict=True))
    loss.backward()
    return loss.item(), entropy.item(), flat_gradient(student)


def distiller(student=None, teacher=None, rows=ROWS, kind=DistillationTrainer, **options):
    """Options go to the trainer if it takes them, and otherwise to its settings."""
    arguments = {"processing_class": tokenizer()}
    arguments |= {it: options.pop(it) for it in inspect.signature(DistillationTrainer).parameters if it in options}
    args = DistillationConfig(**{"output_dir": "out"} | PLAIN | options)
    teacher = tiny_teacher() if teacher is None and not args.teacher_model_name_or_path else teacher
    return kind(tiny_model() if student is None else student, teacher, args, rows, **arguments)


def our_step(student, teacher, rows=ROWS, **options):
    """As `plain_step`, by one step over all the rows."""
    options = {"global_batch_size": len(rows), "max_steps": 1, "callbacks": [watcher := GradientWatcher()]} | options
    (run := distiller(copy.deepcopy(student), copy.deepcopy(teacher), rows, **options)).train()
    return history(run)[0], history(run, "entropy")[0], watcher.gradients[0]


def trls_trainer(which, student, teacher, rows, **settings):
    """One of TRL's two trainers, made to train on the rows' own answers. Each row's labels end with its answer."""
    import datasets
    import trl
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    class OnGivenText(trl.DistillationTrainer):
        def _generate(self, prompts):
            cuts = [(row["input_ids"], row["labels"].count(-100)) for row in (rows[int(it)] for it in prompts)]
            return [ids[:cut] for ids, cut in cuts], [ids[cut:] for ids, cut in cuts], None, None, []

    settings = {"output_dir": "trl", "report_to": "none", "disable_tqdm": True} | PLAIN | NO_CHECKPOINTING | settings
    if which == "stable":
        data = datasets.Dataset.from_list([{"prompt": str(number)} for number in range(len(rows))])
        args = trl.DistillationConfig(shuffle_dataset=False, **settings)
        return OnGivenText(student, teacher, args, data, processing_class=tokenizer())
    masked = [
        {"prompt": "", "input_ids": it["input_ids"], "completion_mask": [int(label >= 0) for label in it["labels"]]}
        for it in rows
    ]
    data, args = datasets.Dataset.from_list(masked), GKDConfig(lmbda=0.0, **settings)
    return GKDTrainer(student, teacher, args, train_dataset=data, processing_class=tokenizer())
