"""TensorBoard and MLflow, read back with their own libraries, and a user's own tracker."""

import threading
import time
from pathlib import Path

import pytest

from support.runs import StopAt, history, trainer
from support.text import rows
from truestep import InputError
from truestep.tracking.session import chosen
from truestep.tracking.trackers import guard


def sft(**options):
    return trainer("sft", rows("text", 8), global_batch_size=2, save_strategy="steps", save_steps=2, **options)


def stopped_and_resumed(**options):
    sft(callbacks=[StopAt(2)], **options).train()
    run = sft(**options)
    run.train(resume_from_checkpoint=True)
    eval_loss = run.evaluate(rows("text", 2))["eval_loss"]
    run.close()
    return [(step, pytest.approx(loss)) for step, loss in enumerate(history(run), 1)], [(4, pytest.approx(eval_loss))]


def test_tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    losses, eval_losses = stopped_and_resumed(report_to="tensorboard")
    [folder] = Path("out/runs").iterdir()
    events = EventAccumulator(str(folder)).Reload()
    assert [(it.step, it.value) for it in events.Scalars("train/loss")] == losses
    assert [(it.step, it.value) for it in events.Scalars("eval/loss")] == eval_losses


def test_mlflow(tmp_path, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_TAGS", '{"team": "search", "round": 2}')
    (client := mlflow.MlflowClient()).rename_experiment("0", "Renamed")
    losses, eval_losses = stopped_and_resumed(report_to="mlflow", run_name="https://me:hunter2@host/mine")
    [run], hidden_name = client.search_runs(["0"]), "https://me:<hidden>@host/mine"
    assert (run.data.tags["team"], run.data.tags["round"], len(client.search_experiments())) == ("search", "2", 1)
    assert (run.info.run_name, run.info.status, run.data.params["learning_rate"]) == (hidden_name, "FINISHED", "0.1")
    assert [(it.step, it.value) for it in client.get_metric_history(run.info.run_id, "loss")] == losses
    assert [(it.step, it.value) for it in client.get_metric_history(run.info.run_id, "eval_loss")] == eval_losses

    with mlflow.start_run() as users:
        (last := sft(report_to="mlflow", overwrite_output_dir=True)).train()
        last.close()
        assert (found := client.get_run(users.info.run_id)).info.status == "RUNNING"
        assert found.data.metrics["loss"] == history(last)[-1]
        assert found.data.tags["team"] == "search"

        monkeypatch.setenv("MLFLOW_NESTED_RUN", "true")
        monkeypatch.setenv("MLFLOW_FLATTEN_PARAMS", "1")
        nested = {"lr_scheduler_type": "cosine", "lr_scheduler_kwargs": {"num_cycles": 2}, "overwrite_output_dir": True}
        children = []
        for most in ("", "3"):
            monkeypatch.setenv("MLFLOW_MAX_LOG_PARAMS", most)
            (last := sft(report_to="mlflow", max_steps=1, **nested)).train()
            last.close()
            children.append(client.search_runs(["0"], f"tags.mlflow.parentRunId = '{users.info.run_id}'")[0])
        assert (children[0].info.status, children[0].data.params["lr_scheduler_kwargs.num_cycles"]) == ("FINISHED", "2")
        assert len(children[1].data.params) == 3


def test_mlflows_variables_are_checked_before_any_work(monkeypatch):
    monkeypatch.setenv("MLFLOW_TAGS", "team=search")
    with pytest.raises(InputError, match="MLFLOW_TAGS must be a JSON object"):
        sft(report_to="mlflow")
    monkeypatch.setenv("DISABLE_MLFLOW_INTEGRATION", "TRUE")
    assert chosen(sft(report_to="mlflow").args) == []


class Mine:
    def __init__(self, on_log=lambda: None):
        self.calls, self.on_log = [], on_log

    def start(self, config):
        self.calls.append(config["settings"]["learning_rate"])

    def log(self, row):
        self.on_log()
        self.calls.append(row)

    def finish(self, failed):
        self.calls.append(failed)


def test_a_users_object():
    (run := sft(report_to=[mine := Mine()])).train()
    run.close()
    assert mine.calls == [0.1, *run.state.log_history, False]
    with pytest.raises(InputError, match="objects with a `log` method"):
        sft(report_to=[3])


def test_a_tracker_that_fails_costs_one_warning(said):
    assert sft(report_to=[Mine(lambda: 1 / 0)]).train().global_step == 4
    assert said().count("Mine failed (division by zero)") == 1


def test_a_tracker_that_stalls_costs_one_warning_and_no_row(said, monkeypatch):
    monkeypatch.setattr(guard, "PATIENCE", 0.1)
    is_back = threading.Event()
    (run := sft(report_to=[mine := Mine(lambda: is_back.wait() and time.sleep(0.15))])).train()
    assert said().count("Mine does not answer") == 1
    is_back.set()
    run.close()
    assert mine.calls == [0.1, *run.state.log_history, False]
