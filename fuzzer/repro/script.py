"""Puts a script together. No text from a campaign gets into it but as a literal or a comment."""

import json
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fuzzer.model.case import THREADS
from fuzzer.model.failure import USER, Failure
from fuzzer.model.verdict import DEATHS
from fuzzer.refs.errors import InputError
from fuzzer.repro.calls import Calls, variable
from fuzzer.repro.excerpt import Excerpt
from fuzzer.repro.expectation import expectation
from fuzzer.repro.forms import building, flattening
from fuzzer.repro.lists import Lists
from fuzzer.repro.literals import literal
from fuzzer.repro.tensors import LIBRARIES, Tensors
from fuzzer.triage.block import describe_worst, first_line, printable

# Python reads an encoding from the first two lines, so no text of a user's may be there.
_HEADER = """\
# Written by ulpfuzz. This exits with 1 while the fault is there, with 0 once it is fixed,
# and with 2 if the kernel cannot be loaded."""

_MEMORY_KINDS = {"gap_read", "unwritten", "out_of_bounds", "flaky", "stateful", "crash"}
_FLAKY_RUNS = 200  # misses a failure of one call in twenty once in 28,000 times
_COMPILE_S = 300
_FULL_PRECISION = (
    "torch.backends.cudnn.allow_tf32 = False",
    "torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False",
    "torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False",
)


@dataclass(frozen=True)
class Script:
    text: str
    data: str = ""  # for the file beside it, if it needs one


def script_for(
    failure: Failure, as_test: bool = False, beside: Path | None = None, kernel: str = ""
) -> Script:
    """Large inputs go into the file `beside`, or else into the script. `kernel` is FILE:NAME."""
    try:
        return _Writer(failure, beside, kernel).script(as_test)
    except InputError:
        raise
    except (KeyError, ValueError, TypeError, IndexError, AttributeError) as error:
        raise InputError(
            f"no script can be written for {failure.finding}: {error}; use `ulpfuzz replay`"
        ) from None


class _Writer:
    def __init__(self, failure: Failure, beside: Path | None, kernel: str) -> None:
        self._failure, self._verdict, self._beside = failure, failure.verdict, beside
        self._record = record = json.loads(failure.calling)
        if kernel:
            file, _, name = kernel.rpartition(":")
            record["function"] = {"file": str(Path(file).expanduser().resolve()), "name": name}
            record["declares"] = True
        self._library = record["arrays"] or "torch"
        self._is_built_in = failure.kernel.backend != USER and not record["function"]
        self._effect = self._verdict.effect or self._verdict.kind
        self._excerpt = Excerpt(self._library if self._library in LIBRARIES else "torch")
        self._excerpt.module(LIBRARIES[self._library].imports)
        self._lists = Lists(self._excerpt, beside)
        kinds = {self._effect, self._verdict.kind}
        tensors = Tensors(self._library, failure.place.device, self._excerpt, self._lists)
        tensors.pads_all = bool(kinds & _MEMORY_KINDS - {"stateful", "unwritten"})
        tensors.pads = tensors.pads_all or not self._is_built_in or self._library != "torch"
        is_plain = self._is_built_in and self._library != "numpy"
        threads = any(THREADS in each.config for each in (failure.case, *failure.case.earlier))
        self._calls = Calls(record, self._library, self._excerpt, tensors, is_plain, threads)
        self._overruns_own = self._effect == "out_of_bounds" and (
            self._verdict.output not in failure.case.tensors
        )
        may_be_unwritten = record["allocates"] and kinds & {"nan", "gap_read", "flaky"}
        self._guards = (
            self._library == "torch"
            and failure.kernel.backend == USER
            and bool(self._overruns_own or "unwritten" in kinds or may_be_unwritten)
        )

    def script(self, as_test: bool) -> Script:
        if self._record.get("samples") and self._verdict.symptom == "values":
            raise ValueError("its right results are random")
        excerpt = self._excerpt
        setup, body = self._setup(), self._problem()
        # Under pytest, whatever changes the process for good must have one of its own.
        is_stateful = self._verdict.kind == "stateful" or any(
            c["other_stream"] for c in self._record["calls"]
        )
        is_intrusive = (
            self._guards
            or self._record["declares"]
            or self._record["interpreted"]
            or is_stateful
            or excerpt.environment
        )
        is_apart = self._effect in DEATHS or (as_test and bool(is_intrusive))
        ending = self._ending(as_test, is_apart)
        data = self._lists.definition()
        if self._record["interpreted"]:
            indented = textwrap.indent("\n".join(body), "    ")
            body = [f"with {excerpt.piece('interpreting')}():", indented]
        functions = [_function("problem", [*setup, "", *body]), *excerpt.blocks.values()]
        code = "\n\n\n".join([*functions, *["\n".join(data)] * bool(data), *ending])
        constants = [name for name in ("inf", "nan") if re.search(rf"(?<![\w.'])\b{name}\b", code)]
        imports = excerpt.imports | {"import sys"}
        imports |= {f"from math import {', '.join(constants)}"} if constants else set()
        first = ["import os", "", *excerpt.environment, ""] if excerpt.environment else []
        head = [_HEADER, "#", *self._comments(), "", *first, *_sorted(imports - set(first))]
        packed = "\n".join(self._lists.packed) if self._beside else ""
        return Script("\n".join(head) + f"\n\n\n{code}\n", packed)

    def _comments(self) -> list[str]:
        failure, verdict = self._failure, self._verdict
        versions = ", ".join(f"{name} {v}" for name, v in failure.place.versions.items())
        lines = [
            f"{verdict.severity.upper()} {failure.finding}  {failure.cause.title}",
            describe_worst(verdict.output, verdict.mismatch) if verdict.mismatch else "",
            first_line(verdict.message),
            f"Passes when {', or '.join(failure.cause.passes)}" * bool(failure.cause.passes),
            f"Seen on {failure.place.hardware}, with {versions}",
        ]
        return [f"# {part}" for line in lines for part in textwrap.wrap(printable(line), 98)]

    def _setup(self) -> list[str]:
        record, excerpt = self._record, self._excerpt
        lines = [
            f"{excerpt.module('importlib')}.import_module({literal(name)})"
            for name in record["imports"]
        ]
        lines += LIBRARIES[self._library].setup
        lines += [f"{excerpt.piece('start')}()"] if self._library == "mindspore" else []
        lines += [f"{excerpt.piece('guard_allocations')}()"] if self._guards else []
        if self._is_built_in:
            return lines + self._built_in()
        if (form := record.get("form")) and "recipe" in form:
            lines += building(form, record["function"].get("file"), record["interpreted"], excerpt)
        else:
            lines += [f"{excerpt.piece('ignore_declarations')}()"] if record["declares"] else []
            lines.append(f"kernel = {self._loading(record['function'])}")
        if form:
            lines += flattening(form, excerpt, self._loading)
        if record["backward"] is not None and self._failure.case.direction == "backward":
            lines.append(f"backward = {self._loading(record['backward'])}")
        return lines

    def _loading(self, home: dict[str, str]) -> str:
        if "file" in home:
            return (
                f"{self._excerpt.piece('load')}({literal(home['file'])}, {literal(home['name'])})"
            )
        if not home:
            raise InputError(
                f"{self._failure.kernel.name} has no name in any file, so a script cannot find it; "
                "give it one, and add --kernel FILE.py:FUNCTION"
            )
        self._excerpt.module("importlib")
        module = f"importlib.import_module({literal(home['module'])})"
        if "key" not in home:
            return (
                f"{self._excerpt.module('operator')}.attrgetter({literal(home['name'])})({module})"
            )
        return f"getattr({module}, {literal(home['name'])})[{literal(home['key'])}]"

    def _built_in(self) -> list[str]:
        """The code is this installation's. The campaign only says which."""
        from fuzzer.kernels.backends import backend_kernel, built_in_module
        from fuzzer.kernels.calling import origin_of

        ref, excerpt, case = self._failure.kernel, self._excerpt, self._failure.case
        excerpt.take_environment(built_in_module(ref.backend))
        origin = origin_of(backend_kernel(ref.backend, ref.op))
        lines = list(_FULL_PRECISION) if self._failure.place.device.startswith("cuda") else []
        if self._library == "jax":
            lines = [f"{excerpt.module('jax')}.config.update('jax_enable_x64', True)"]
            lines.append("jax.config.update('jax_default_matmul_precision', 'highest')")
        for inplace in sorted({each.inplace for each in (*case.earlier, case)}):
            text = excerpt.expression((inplace and origin.inplace) or origin.function)
            if origin.is_compiled and self._library == "jax":
                text = f"{excerpt.piece('jitted')}({text})"
            elif origin.is_compiled:
                text = (
                    f"torch.compile(lambda *a, **k: {text}(*a, **k), fullgraph=True, dynamic=False)"
                )
            lines.append(f"{'kernel_in_place' if inplace else 'kernel'} = {text}")
        return lines

    def _problem(self) -> list[str]:
        failure, verdict, effect = self._failure, self._verdict, self._effect
        *earlier, last = zip(
            (*failure.case.earlier, failure.case), self._record["calls"], strict=True
        )
        lines = self._limits()
        for number, (case, call) in enumerate(earlier, 1):
            statements = self._calls.statements(case, call, self._name_of(case))
            lines += [f"# Earlier call {number}, which the fault needs", *statements, ""]
        around = verdict.output if effect == "out_of_bounds" and not self._overruns_own else ""
        within = verdict.output if effect == "input_modified" else ""
        lines += self._calls.statements(*last, self._name_of(failure.case), around, within)
        if self._overruns_own:
            judgement = "next(filter(None, (change() for change in GUARDS)), '')"
        elif around or within:
            judgement = "change()"
        elif effect in (*DEATHS, "exception", "stray_access", "race"):
            judgement = "''"
            lines += ["torch.accelerator.synchronize()"] * (
                self._library == "torch" and failure.place.device != "cpu"
            )
        else:
            result, has_ties = variable(verdict.output), self._record.get("ties", False)
            judgement = expectation(verdict, result, self._excerpt, self._lists, has_ties)
        # A call that corrupts the heap may end the process only some calls later.
        is_rare = failure.reproduced < failure.tries or verdict.kind in ("flaky", "crash")
        if not (is_rare or last[1]["other_stream"]):
            return [*lines, f"return {judgement}"]
        lines += [f"if found := {judgement}:", "    return found"] * (judgement != "''")
        loop = f"for _ in range({_FLAKY_RUNS}):  # it may not show on every run"
        return [loop, textwrap.indent("\n".join(lines), "    "), "return ''"]

    def _limits(self) -> list[str]:
        amount = re.search(r"(?:within|over) ([\d.,]+)", self._verdict.message)
        if self._effect == "hang":
            is_compiled = self._failure.kernel.backend in ("compile", "jax")
            seconds = max(float(amount[1]) if amount else 10, _COMPILE_S * is_compiled)
            return [f"{self._excerpt.piece('limit_time')}({seconds:g})"]
        if self._effect == "out_of_memory" and self._failure.place.device == "cpu":
            return [f"{self._excerpt.piece('limit_memory')}(512)"]
        return []

    def _name_of(self, case: Any) -> str:
        return "kernel_in_place" if case.inplace and self._is_built_in else "kernel"

    def _ending(self, as_test: bool, is_apart: bool) -> list[str]:
        apart = f"{self._excerpt.piece('in_own_process')}()" if is_apart else "problem()"
        run = f"problem() if '--here' in sys.argv else {apart}" if is_apart else apart
        main = f"if __name__ == '__main__':\n    sys.exit({f'({run})' if is_apart else run} or 0)"
        name = f"test_{variable(self._failure.case.op)}_{self._failure.finding}"
        test = _function(name, [f"found = {apart}", "assert not found, found"])
        return [test, main] if as_test else [main]


def _function(name: str, lines: list[str]) -> str:
    return f"def {name}():\n" + textwrap.indent("\n".join(lines).strip("\n"), "    ")


def _sorted(imports: set[str]) -> list[str]:
    return sorted(imports, key=lambda line: (line.startswith("from"), line))
