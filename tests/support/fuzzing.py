"""What the fuzzers share. A reader's runs as `python -m tests.FORMAT.fuzz FIRST_SEED COUNT BACKEND`.

ULNA_FUZZ_COUNT and ULNA_FUZZ_SEED make the tests' runs longer, or start them elsewhere.
"""

import faulthandler
import json
import os
import signal
import subprocess
import sys
import traceback
import warnings
from collections import Counter

from tests.support.commands import ROOT

CLOCK_SECONDS = 120
"""For a case that waits without using the CPU."""


def with_fallback(backend):
    return list(dict.fromkeys([backend, "CpuRef"]))


def raise_cause(fault, cause, layers=()):
    """In place of `CompileFault.__init__`. Users get a fallback for a fault in a backend, but a test must not."""
    raise cause


def fuzz(attempt, first, count, *, memory_bytes, cpu_seconds):
    """Call `attempt(seed)` under limits that end this process, and print a tally of the outcomes that it names.

    It gives one name, or a tally of its own. An exception or a warning is a fault. Returns the exit status.
    """
    import resource

    tally = Counter()
    resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    faulthandler.enable()
    warnings.simplefilter("error")
    for seed in range(int(first), int(first) + int(count)):
        print(f"seed {seed}", end="\r", file=sys.stderr, flush=True)  # names the case if the process dies
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # its signal ends the process, in native code too
        faulthandler.dump_traceback_later(CLOCK_SECONDS, exit=True)
        try:
            outcome = attempt(seed)
            tally.update([outcome] if isinstance(outcome, str) else outcome)
        except Exception:
            tally["fault"] += 1
            print(f"seed {seed}: {traceback.format_exc(-4)}", flush=True)
    faulthandler.cancel_dump_traceback_later()
    print(json.dumps(tally, sort_keys=True))
    return int(tally["fault"] > 0)


def outcomes(module, first, count, *arguments):
    """The tally of a fuzzer that runs in a process of its own, and must find no fault."""
    import pytest  # the emulated Python has none

    if sys.platform != "linux":
        pytest.skip("needs Linux's limits on memory and CPU time")
    seeds = os.environ.get("ULNA_FUZZ_SEED", str(first)), os.environ.get("ULNA_FUZZ_COUNT", str(count))
    command = [sys.executable, "-m", module, *seeds, *arguments]
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]
    return Counter(json.loads(done.stdout.splitlines()[-1]))
