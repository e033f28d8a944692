"""The process that runs a solution. `supervise/sandbox.py` starts it, and times its calls."""

import gc
import json
import mmap
import os
import pickle
import resource
import sys
import threading
import traceback
from collections.abc import Callable
from ctypes import sizeof
from dataclasses import replace
from typing import Any

from fuzzer.api.checking import as_in_a_worker
from fuzzer.execute.devices import import_modules, select_device
from fuzzer.execute.heap import keep_freed_memory
from fuzzer.model.failure import Failure, KernelRef
from fuzzer.model.pairs import Judgement, Pair, untested
from fuzzer.model.work import Settings
from fuzzer.refs.errors import InputError
from fuzzer.search.runner import DeviceLost
from fuzzer.supervise.answers import as_answer, packed
from fuzzer.supervise.breadcrumb import Breadcrumb
from fuzzer.supervise.replay import replay_here
from fuzzer.supervise.watchdog import sample
from fuzzer.verify.binding import Solution, load_problem
from fuzzer.verify.judging import Judging
from fuzzer.verify.problem import Untestable
from fuzzer.verify.searching import Process

_SHRINK_S = 2  # only values can shrink

Answer = Callable[[dict[str, Any]], None]


def judge(pair: Pair, process: Process, answer: Answer) -> None:
    def conclude(judgement: Judgement) -> None:
        answer(as_answer(replace(process.report, judgement=judgement)))

    settings = process.settings
    try:
        import_modules(settings.imports)
        select_device(settings.device)
        with as_in_a_worker(settings, may_use_dynamo=False):
            answer({"stage": "problem"})
            with process.calling():
                problem = load_problem(pair.problem)
            answer({"stage": "import"})
            solution = Solution(pair.solution, pair.name, settings.device, process.calling)
            answer({"stage": "search"})
            judging = Judging(pair, problem, solution, process)
            judgement = judging.at_its_shapes()
            if judgement.verdict != "pass" or not pair.is_general:
                conclude(judgement)  # which stands, should the rest end this process
            if judgement.verdict == "pass":
                conclude(judging.beyond(judgement))
    except Untestable as reason:
        conclude(untested(reason.cause, str(reason)))
    except InputError as error:
        conclude(untested("device", str(error)))
    except DeviceLost as lost:
        if process.is_guarded:
            conclude(Judgement("fail", "crash", f"it faults the device: {lost}"))
    except Exception:
        conclude(untested("ulpfuzz", f"ulpfuzz itself failed: {traceback.format_exc()[-1500:]}"))


def replay(failure: Failure, kernel: KernelRef, settings: Settings, answer: Answer) -> None:
    result = replay_here(failure, kernel, settings)
    verdict = result.verdict
    failures = packed([replace(failure, verdict=verdict)] * verdict.failed)
    counts = {"state": result.state, "failed": result.failed, "tries": result.tries}
    answer({**counts, "status": verdict.status, "message": verdict.message, "failures": failures})


def main() -> None:
    gc.freeze()
    (first, second), settings = pickle.load(sys.stdin.buffer)
    settings = replace(settings, shrink_s=_SHRINK_S)
    crumb, answers = map(int, sys.argv[1:])
    del sys.argv[1:]  # a solution may parse them
    breadcrumb = Breadcrumb.from_buffer(mmap.mmap(crumb, sizeof(Breadcrumb)))
    threading.Thread(target=sample, args=[breadcrumb.activity], daemon=True).start()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    keep_freed_memory()
    with open(answers, "w") as file:

        def answer(content: dict[str, Any]) -> None:
            print(json.dumps(content), file=file, flush=True)

        answer({"stage": "start"})
        for stream in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        if isinstance(first, Pair):
            judge(first, Process(settings, breadcrumb, is_guarded=second), answer)
        else:
            replay(first, second, settings, answer)
    os._exit(0)  # a solution's threads and exit handlers get no say


if __name__ == "__main__":
    main()
