"""`hyperparameter_search` on Optuna, run on transformers too where it can."""

import json
import re
import sys
from functools import partial
from pathlib import Path

import optuna
import pytest
import torch
import transformers
from transformers import TrainerCallback

import truestep
from support.processes import outcomes, values
from support.regression import Regressor, both, regression, trained, weights
from support.runs import history, trainer
from support.text import rows
from support.wandb import offline_runs
from truestep import InputError, TruestepError

RATES = [0.001, 0.05, 0.01]


def searching(library=truestep, mixin=object, **options):
    return regression(library, mixin, **{"model_init": lambda: Regressor(), "optim": "sgd"} | options)


def rate(trial):
    return {"learning_rate": trial.suggest_float("learning_rate", 0, 1e30)}


class InTurn(optuna.samplers.RandomSampler):
    def __init__(self, **lists):
        super().__init__(seed=0)
        self.lists = {"learning_rate": RATES} | lists

    def sample_independent(self, study, trial, name, distribution):
        return self.lists[name][trial.number]


def search(run, **options):
    return run.hyperparameter_search(**{"hp_space": rate, "n_trials": 3, "sampler": InTurn()} | options)


def loss_at(learning_rate, width=8):
    run = trained(transformers, output_dir="theirs", model=Regressor(width), optim="sgd", learning_rate=learning_rate)
    return run.evaluate()["eval_loss"]


class Watching(TrainerCallback):
    def __init__(self):
        self.runs = []

    def on_train_end(self, args, state, control, **_):
        self.runs.append((state.is_hyper_param_search, state.trial_name, state.trial_params, state.global_step))


@both
def test_the_best_trial_is_found_and_trained_again(library):
    run = searching(library, save_strategy="steps")
    best = search(run)
    assert (best.run_id, best.hyperparameters) == ("1", {"learning_rate": 0.05})
    assert best.objective == pytest.approx(loss_at(0.05), rel=1e-5)
    assert sorted(it.parent.name for it in Path("out").glob("*/checkpoint-4")) == ["run-0", "run-1", "run-2"]
    for name, value in best.hyperparameters.items():
        setattr(run.args, name, value)
    run.train()
    assert run.evaluate()["eval_loss"] == pytest.approx(best.objective, rel=1e-5)
    assert Path("out/checkpoint-4").is_dir()
    assert not run.state.is_hyper_param_search


@both
def test_the_default_space_and_objective(library):
    run = searching(library, max_steps=-1, compute_metrics=lambda _: {"one": 1.0, "two": 2.0})
    best = run.hyperparameter_search(n_trials=1, direction="maximize", sampler=optuna.samplers.RandomSampler(0))
    assert best.objective == 3
    assert set(best.hyperparameters) == {"learning_rate", "num_train_epochs", "seed", "per_device_train_batch_size"}
    epochs, batch = (best.hyperparameters[it] for it in ("num_train_epochs", "per_device_train_batch_size"))
    assert run.state.global_step == epochs * max(1, 16 // batch)


def sized(trial):
    return Regressor(8 if trial is None else trial.suggest_int("width", 2, 16))


@both
def test_model_init_draws_values_and_there_may_be_two_objectives(library):
    run = searching(library, model_init=sized)
    front = search(
        run,
        sampler=InTurn(learning_rate=[0.05, 0.001, 0.0], width=[12, 4, 8]),
        direction=["minimize", "minimize"],
        compute_objective=lambda metrics: [metrics["eval_loss"], run.model.head.in_features],
    )
    assert [(it.run_id, it.hyperparameters["width"]) for it in front] == [("0", 12), ("1", 4)]
    assert front[1].objective == pytest.approx([loss_at(0.001, width=4), 4], rel=1e-5)


class PruningTheSecond(optuna.pruners.BasePruner):
    def prune(self, study, trial):
        return trial.number == 1 and trial.last_step == 2


@both
def test_a_pruned_trial_stops_and_is_not_the_best(library):
    run = searching(library, eval_strategy="steps", save_strategy="steps", callbacks=[watcher := Watching()])
    storage = optuna.storages.InMemoryStorage()
    options = {"pruner": PruningTheSecond(), "storage": storage, "study_name": "mine"}
    assert search(run, hp_name=lambda trial: f"lr-{trial.params['learning_rate']}", **options).run_id == "2"
    assert watcher.runs == [
        (True, f"lr-{it}", {"learning_rate": it}, steps) for it, steps in zip(RATES, [4, 2, 4], strict=True)
    ]
    trials = optuna.load_study(study_name="mine", storage=storage).trials
    assert [it.state.name for it in trials] == ["COMPLETE", "PRUNED", "COMPLETE"]
    assert list(trials[2].intermediate_values.values()) == history(run, "eval_loss")
    assert Path("out/lr-0.01/checkpoint-4").is_dir()


def test_a_trial_that_diverges_does_not_end_the_search():
    run = searching(max_grad_norm=0)
    assert search(run, sampler=InTurn(learning_rate=[1e30, 0.01, 1e30])).run_id == "1"
    assert run.args.learning_rate == 0.02
    with pytest.raises(TruestepError, match="No trial of the search was completed"):
        search(searching(max_grad_norm=0, output_dir="other"), sampler=InTurn(learning_rate=[1e30] * 3))


def test_trials_of_one_name_keep_their_own_files_and_tracker_runs():
    class Tracker:
        def __init__(self):
            self.events = []

        def log(self, row):
            self.events += [row["learning_rate"]] if row["step"] == 1 else []

        def finish(self, failed):
            self.events.append(failed)

    search(searching(report_to=(tracker := Tracker())), hp_name=lambda _: "same")
    assert tracker.events == [0.001, False, 0.05, False, 0.01, False]
    for number, name in enumerate(["same", "same-1", "same-2"]):
        assert json.loads(Path("out", name, "run.json").read_text())["settings"]["learning_rate"] == RATES[number]
        assert Path("out", name, "train.log").read_text().count("Trial ") == 1
        assert Path("out", name, "metrics.jsonl").read_text().count("eval_loss") == 1


def test_a_second_search_does_not_replace_the_firsts_checkpoints():
    search(run := searching(save_strategy="steps"), n_trials=1)
    with pytest.raises(InputError, match="run-0 holds an earlier run"):
        search(searching(save_strategy="steps"), n_trials=1)
    first = Path("out/run-0/checkpoint-4/manifest.json").read_bytes()
    search(run, n_trials=1)
    assert Path("out/run-0/earlier-1/checkpoint-4/manifest.json").read_bytes() == first


def test_a_baseline_is_kept_when_the_best_trial_is_trained_in_its_folder():
    (run := searching(save_strategy="steps")).train()
    run.save_model()
    baseline = Path("out/model.safetensors").read_bytes()
    search(run, n_trials=2)
    run.args.learning_rate = 0.01
    run.train()
    run.save_model()
    assert Path("out/earlier-1/model.safetensors").read_bytes() == baseline
    assert Path("out/model.safetensors").read_bytes() != baseline


def test_the_run_after_a_search_may_ask_to_resume():
    search(run := searching(), n_trials=1)
    assert run.train(resume_from_checkpoint=True).global_step == 4


def test_a_search_opens_no_repository_under_a_trials_name(hub, said):
    search(searching(push_to_hub=True, save_strategy="steps"), n_trials=1)
    assert re.findall(r"Uploaded the model to \w+/([\w-]+)", said()) == ["out"]


@both
def test_call_model_init_is_overridden_and_model_init_assigned(library):
    class Zeroing:
        def call_model_init(self, trial=None):
            (model := super().call_model_init(trial)).first.requires_grad_(False).weight.zero_()
            return model

    run = searching(library, Zeroing)
    run.model_init = partial(Regressor, width=4)
    run.train()
    assert torch.equal(run.model.first.weight, torch.zeros(4, 8))


def test_a_dict_is_a_trial_of_one_run(said):
    run = searching(model_init=lambda trial: Regressor(trial["width"] if trial else 8))
    run.train(trial={"learning_rate": 0.05, "width": 4})
    assert run.evaluate()["eval_loss"] == pytest.approx(loss_at(0.05, width=4), rel=1e-5)
    assert (run.args.learning_rate, run.state.trial_params["width"]) == (0.02, 4)
    assert "'width' is no setting" in said()


@pytest.mark.parametrize(
    ("of_the_trainer", "of_the_search", "message"),
    [
        ({}, {"backend": "ray"}, "runs on backend='optuna', not 'ray'"),
        ({}, {"n_jobs": 2}, "n_jobs must be 1"),
        ({}, {"direction": "up"}, "The Optuna study cannot be created"),
        ({}, {"hp_space": lambda _: {"learning_rate": -1}}, "learning_rate must be at least 0"),
        ({}, {"hp_space": lambda _: {"bf16": True}}, "bf16 cannot be changed"),
        ({"eval_dataset": None}, {}, "needs an eval_dataset"),
        ({"model_init": None, "model": Regressor()}, {}, "needs a Trainer with a model_init"),
    ],
)
def test_a_mistake_is_refused_before_training(of_the_trainer, of_the_search, message):
    with pytest.raises(InputError, match=message):
        search(run := searching(**of_the_trainer), **of_the_search)
    assert run.state.global_step == 0


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(InputError, match="pip install optuna"):
        searching().hyperparameter_search()


def test_sft_does_not_ignore_a_model_init():
    run = trainer("sft", rows("text", 2))
    run.model_init = Regressor
    with pytest.raises(InputError, match="SFTTrainer takes no model_init"):
        run.train()


@pytest.mark.slow
@pytest.mark.parametrize("has_a_run", [False, True])
def test_each_trial_is_a_run_in_wandb(has_a_run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")

    def script(_):
        import wandb

        own = wandb.init(name="mine", project="p") if has_a_run else None
        search(run := searching(**{} if has_a_run else {"report_to": "wandb", "run_name": "mine"}))
        run.train()
        run.close()
        assert wandb.run is own

    values(1, script)
    runs = {it.run.display_name: it for it in offline_runs()}
    assert sorted(runs) == ["mine", "run-0", "run-1", "run-2"]
    for name, expected in zip(sorted(runs), [0.02, *RATES], strict=True):
        assert runs[name].config["learning_rate"] == expected
        assert [row["train/global_step"] for row in runs[name].rows if "train/loss" in row] == [1, 2, 3, 4]
        assert runs[name].run.run_group == ("" if name == "mine" else "mine")
        assert runs[name].run.project == ("p" if has_a_run else "huggingface")
    assert [runs[f"run-{it}"].exit_codes for it in range(3)] == [[0]] * 3


@pytest.mark.slow
def test_each_trial_is_a_run_in_mlflow_under_the_users(tmp_path, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    with mlflow.start_run() as own:
        search(searching(report_to="mlflow"))
    found = mlflow.MlflowClient().search_runs(["0"], f"tags.`mlflow.parentRunId` = '{own.info.run_id}'")
    assert {it.info.run_name: (float(it.data.params["learning_rate"]), it.info.status) for it in found} == {
        f"run-{number}": (it, "FINISHED") for number, it in enumerate(RATES)
    }


@pytest.mark.slow
@pytest.mark.parametrize("fsdp", [False, True])
def test_two_processes_run_each_trial_together(fsdp):
    def script(_):
        options = {"per_device_train_batch_size": 2, "eval_strategy": "steps", "fsdp": fsdp}
        run = searching(model_init=sized, callbacks=[watcher := Watching()], **options)
        sampler = InTurn(learning_rate=[1e30, 0.05, 0.05], width=[8, 8, 4])
        best = search(run, sampler=sampler, pruner=PruningTheSecond())
        run.args.learning_rate = best.hyperparameters["learning_rate"]
        run.train()
        return best, [it[-1] for it in watcher.runs], weights(run)

    (best, steps, last), other = values(2, script)
    assert (best, steps) == other[:2]
    assert (best.run_id, best.hyperparameters, steps) == ("2", {"learning_rate": 0.05, "width": 4}, [2, 4, 4])
    assert best.objective == pytest.approx(loss_at(0.05, width=4), rel=1e-5)
    torch.testing.assert_close(last, weights(trained(output_dir="alone", optim="sgd", learning_rate=0.05)))


@pytest.mark.slow
@pytest.mark.parametrize("failing_rank", [0, 1])
def test_a_failure_on_one_process_ends_the_search_on_both(failing_rank):
    def script(rank):
        def model_init(trial):
            if trial is not None and rank == failing_rank:
                raise KeyError("no such layer")
            return Regressor()

        search(searching(model_init=model_init))

    assert all("no such layer" in str(it.error) for it in outcomes(2, script))
