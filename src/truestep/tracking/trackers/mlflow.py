"""MLflow: in the user's active run if there is one, and otherwise in a run that truestep makes and ends."""

import json
import logging
import os
import re
import time
from collections.abc import Mapping
from typing import Any

from truestep.errors import explaining, library, one_line
from truestep.tracking.trackers.base import Tracker, numbers_in

log = logging.getLogger(__name__)


class MLflow(Tracker):
    name = "mlflow"

    def __init__(self, run_name: str | None) -> None:
        self._mlflow, self._run_name = library("mlflow", "report_to"), run_name

    def open(self, run_id: str | None) -> str:
        active = self._mlflow.active_run()
        self._is_ours = active is None
        with explaining("The MLflow run cannot be opened"):
            self._client = self._mlflow.MlflowClient()
            self._id = active.info.run_id if active else self._own_run(run_id or os.environ.get("MLFLOW_RUN_ID"))
        return self._id

    def start(self, config: Mapping[str, Any]) -> None:
        """Log the settings as parameters, which MLflow never changes, and the latest record as an artifact."""
        taken, param = self._client.get_run(self._id).data.params, self._mlflow.entities.Param
        values = {name: it for name, it in config["settings"].items() if name not in taken}
        params = [param(name, (it if isinstance(it, str) else json.dumps(it))[:500]) for name, it in values.items()]
        self._client.log_batch(self._id, params=params)
        self._client.log_dict(self._id, dict(config), "run.json")

    def log(self, row: Mapping[str, Any]) -> None:
        metric, now = self._mlflow.entities.Metric, int(1000 * time.time())
        values = {re.sub(r"[^\w\-. /]", "_", name): it for name, it in numbers_in(row).items() if name != "step"}
        self._client.log_batch(self._id, [metric(name, float(it), now, row["step"]) for name, it in values.items()])

    def finish(self, failed: bool) -> None:
        if self._is_ours:
            self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")

    def _own_run(self, run_id: str | None) -> str:
        if run_id:
            try:
                self._client.update_run(run_id, status="RUNNING")
                return run_id
            except self._mlflow.MlflowException as error:
                log.warning(f"The MLflow run {run_id} cannot be continued, so a new one is made: {one_line(error)}")
        if not (experiment_id := os.environ.get("MLFLOW_EXPERIMENT_ID")):  # which `set_experiment` sets too
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
            found = self._client.get_experiment_by_name(name)
            experiment_id = found.experiment_id if found else self._client.create_experiment(name)
        return self._client.create_run(experiment_id, run_name=self._run_name).info.run_id
