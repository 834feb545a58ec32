"""The `truestep` command."""

import sys
from collections.abc import Sequence

from truestep.cli.job import Job
from truestep.cli.options import parse
from truestep.distributed.joining import join
from truestep.distributed.launch import current_launch
from truestep.distributed.starting import follow_the_launcher, is_first_to_speak, start
from truestep.errors import InputError, TruestepError, naming_missing_libraries
from truestep.tracking import secrets

_EXIT_FAILED, _EXIT_MISTAKE, _EXIT_INTERRUPTED, _EXIT_TERMINATED = 1, 2, 130, 143


def main(arguments: Sequence[str] | None = None) -> int:
    processes = None
    secrets.learn({})
    try:
        follow_the_launcher()
        job = parse(arguments := sys.argv[1:] if arguments is None else arguments)
        if isinstance(job, Job) and job.processes > current_launch().size:
            return start(arguments, job.processes, use_cpu=job.settings.use_cpu)
        processes = join(job.settings.ddp_timeout) if isinstance(job, Job) else join()
        with processes.calling("the command"), naming_missing_libraries():
            return job.run()
    except TruestepError as error:
        from truestep.tracking.console import printable

        # Processes that fail together all have the error, so one on each host tells it.
        if not (processes and processes.has_failed_together and processes.local_rank) and is_first_to_speak():
            print(f"truestep: error: {printable(str(error))}", file=sys.stderr)
        return _EXIT_MISTAKE if isinstance(error, InputError) else _EXIT_FAILED
    except SystemExit as stop:
        if stop.code == _EXIT_TERMINATED:
            return _EXIT_TERMINATED
        raise
    except KeyboardInterrupt:
        if is_first_to_speak():
            print("truestep: interrupted", file=sys.stderr)
        return _EXIT_INTERRUPTED
