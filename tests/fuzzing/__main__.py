"""Runs each fuzzer for a while: `make fuzz FUZZ="json zip --seconds 20"`. `--seed N --seconds 0` repeats one case."""

import argparse
import contextlib
import logging
import random
import tempfile
import time
import traceback
from itertools import count

from fuzzing.cases import CASES

_SLOW_SECONDS = 2


def fuzz(name, first_seed, seconds):
    """Return the number of different faults, and print the first case of each."""
    end, faults = time.monotonic() + seconds, set()
    for seed in count(first_seed):
        started = time.process_time()
        try:
            CASES[name](random.Random(seed))
            assert seed == first_seed or time.process_time() - started < _SLOW_SECONDS, "it is slow"
        except Exception as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            if (fault := (type(error), last.filename, last.lineno)) not in faults:
                faults.add(fault)
                print(f"{name}, seed {seed}: {error!r:.700} at {last.filename}:{last.lineno}", flush=True)
        if time.monotonic() > end:
            print(f"{name}: {seed - first_seed + 1:,} cases from seed {first_seed}, {len(faults)} faults", flush=True)
            return len(faults)
    return None


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", help=f"Any of {', '.join(CASES)}. Unset: all.")
parser.add_argument("--seconds", type=float, default=180)
parser.add_argument("--seed", type=int, default=random.randrange(10**9))
flags = parser.parse_args()
logging.disable()
with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    fault_count = sum(fuzz(name, flags.seed, flags.seconds) for name in flags.names or CASES)
raise SystemExit(bool(fault_count))
