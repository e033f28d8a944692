"""The commands and their options."""

import logging
import math
import secrets
import sys
from datetime import datetime
from typing import Annotated

import typer
from typer import Argument, Exit, Option

from fuzzer.cli.parsing import listed, seconds, size_in_bytes
from fuzzer.model.version import VERSION
from fuzzer.refs.errors import InputError, known_word
from fuzzer.refs.formats import CASE_DTYPES, parse_dtype

MAX_WORKERS = 4096
_LEAST_CASE_MEMORY = 2**20

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Directory = Annotated[str, Argument(metavar="DIR", help="A campaign's folder or URI.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON list of objects.")]
Timeout = Annotated[str, Option(metavar="TIME", help="A kernel call that takes longer is a hang.")]
Names = list[str] | None
Imports = Annotated[
    Names, Option("--import", metavar="MODULE", help="Load this first, as for a device of its own.")
]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"ulpfuzz {VERSION}")
        raise Exit


@app.callback()
def _ulpfuzz(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Fuzz tensor kernels against float64 references."""


@app.command()
def run(
    ops: Annotated[
        Names, Option(metavar="A,B,GLOB*", help="Default: all, or those of --kernel.")
    ] = None,
    backend: Annotated[
        Names, Option(metavar="A,B", help="Whose kernels to test. Default: torch.")
    ] = None,
    kernel: Annotated[
        Names,
        Option(
            metavar="[OP=]FILE.py[:FUNC]",
            help="Your kernel, or all that a file declares; repeatable.",
        ),
    ] = None,
    dtypes: Annotated[
        Names, Option(metavar="A,B", help="Default: all four; not float64 for --kernel.")
    ] = None,
    direction: Annotated[
        str | None, Option(metavar="forward|backward", help="Default: both.")
    ] = None,
    forms: Annotated[
        Names,
        Option(
            metavar="A,B", help="Also call your kernels with: out, inplace, dtype, mixed, scalar."
        ),
    ] = None,
    device: Annotated[
        Names, Option(metavar="A,B", help="Default: the accelerators, else cpu.")
    ] = None,
    imports: Imports = None,
    duration: Annotated[
        str | None, Option(metavar="TIME", help="Default: 60s, unless --cases is given.")
    ] = None,
    cases: Annotated[
        int | None, Option(metavar="N", min=1, help="Stop after this many in all.")
    ] = None,
    seed: Annotated[
        int | None, Option(metavar="N", min=0, max=2**63 - 1, help="Default: a new one.")
    ] = None,
    out: Annotated[
        str | None, Option(metavar="DIR|URI", help="Default: a new folder in ulpfuzz-out.")
    ] = None,
    address: Annotated[
        str | None, Option(metavar="auto|HOST:PORT", help="A Ray cluster to join.")
    ] = None,
    workers: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            max=MAX_WORKERS,
            help="Default: one for each accelerator, else each core.",
        ),
    ] = None,
    no_ray: Annotated[bool, Option("--no-ray", help="Run in one process tree.")] = False,
    timeout: Timeout = "10s",
    case_memory: Annotated[
        str, Option(metavar="SIZE", help="What judging one case may take.")
    ] = "256MiB",
    huge_offsets: Annotated[
        bool, Option("--huge-offsets", help="Also draw strides that reach past 2^31.")
    ] = False,
    metrics_port: Annotated[
        int | None, Option(metavar="N", min=0, max=65535, help="Serve Prometheus metrics.")
    ] = None,
    metrics_host: Annotated[
        str, Option(metavar="HOST", help="The interface to serve them on.")
    ] = "127.0.0.1",
    fail_on: Annotated[
        str,
        Option(metavar="error|edge|accuracy", help="The least severity that gives exit status 1."),
    ] = "error",
) -> None:
    """Search for wrong results, and store each one minimized."""
    from fuzzer.campaign.schedule import Budget
    from fuzzer.cli.campaign import Options, run_campaign
    from fuzzer.model.case import DIRECTIONS
    from fuzzer.model.selection import Selection
    from fuzzer.model.verdict import SEVERITIES
    from fuzzer.model.work import FORMS, Settings

    if address is not None and not (address := address.strip()):
        raise InputError("--address is empty; give auto or HOST:PORT, or leave it out")
    if address and no_ray:
        raise InputError("--address joins a Ray cluster and --no-ray uses none; leave one out")
    if (ops and not listed(ops)) or (dtypes and not listed(dtypes)):
        raise InputError("--ops or --dtypes names nothing; leave it out to test them all")
    if (memory := size_in_bytes("--case-memory", case_memory)) < _LEAST_CASE_MEMORY:
        raise InputError(f"--case-memory {case_memory!r} holds no useful case; give 1MiB or more")
    chosen = set(map(parse_dtype, listed(dtypes)))
    duration_s = (
        seconds("--duration", duration) if duration is not None else math.inf if cases else 60
    )
    backends = tuple(dict.fromkeys(name.lower() for name in listed(backend)))
    options = Options(
        selection=Selection(
            ops=listed(ops),
            kernels=tuple(kernel or ()),
            backends=backends,
            directions=(known_word("direction", direction, DIRECTIONS),)
            if direction
            else DIRECTIONS,
            devices=tuple(name.lower() for name in listed(device)),
            remote=bool(address),
        ),
        settings=Settings(
            dtypes=tuple(dtype for dtype in CASE_DTYPES if dtype in chosen),
            forms=frozenset(known_word("form", form, FORMS) for form in listed(forms)),
            timeout_s=seconds("--timeout", timeout),
            case_memory_bytes=memory,
            huge_offsets=huge_offsets,
            imports=listed(imports),
            backends=backends,
        ),
        budget=Budget(duration_s, cases or math.inf),
        seed=secrets.randbelow(10**9) if seed is None else seed,
        out=out or f"ulpfuzz-out/{datetime.now():%Y%m%d-%H%M%S}",
        address=address,
        no_ray=no_ray,
        workers=workers,
        metrics_host=metrics_host,
        metrics_port=metrics_port,
        fail_on=known_word("severity", fail_on, SEVERITIES),
    )
    raise Exit(run_campaign(options))


@app.command("ops")
def list_ops(
    backend: Annotated[str, Option(metavar="NAME", help="Only those that it has.")] = "torch",
    as_json: AsJson = False,
) -> None:
    """List the ops, each as its kernel is called."""
    from fuzzer.cli.output import print_json
    from fuzzer.execute.backends import table_of
    from fuzzer.refs.catalogue import catalogue
    from fuzzer.search.survey import has_gradient

    ops = [op for op in catalogue().values() if op.name in table_of(backend.strip().lower())]
    if as_json:
        print_json(
            {
                "name": op.name,
                "family": op.family,
                "signature": op.signature,
                "gradient": has_gradient(op),
            }
            for op in ops
        )
    else:
        print("\n".join(f"{op.family:<15}{op.signature}" for op in ops))


@app.command()
def triage(directory: Directory, as_json: AsJson = False) -> None:
    """List a campaign's findings, worst first."""
    from fuzzer.cli import reading

    raise Exit(reading.triage(directory, as_json))


@app.command()
def show(
    directory: Directory,
    finding: Annotated[str, Argument(metavar="ID", help="A finding's id, or the start of one.")],
    full: Annotated[
        bool, Option("--full", help="Dump inputs, expected and actual in full.")
    ] = False,
) -> None:
    """Explain one finding."""
    from fuzzer.cli import reading

    raise Exit(reading.show(directory, finding, full))


@app.command()
def replay(
    directory: Directory,
    finding: Annotated[str | None, Argument(metavar="[ID]", help="Default: every finding.")] = None,
    device: Annotated[
        str | None, Option(metavar="NAME", help="Default: the one it failed on.")
    ] = None,
    imports: Imports = None,
    timeout: Timeout = "10s",
) -> None:
    """Run stored cases again. The exit status is 1 if one still fails."""
    from fuzzer.cli import reading

    timeout_s = seconds("--timeout", timeout)
    raise Exit(reading.replay(directory, finding, device, listed(imports), timeout_s))


def main() -> None:
    logging.basicConfig(format="ulpfuzz: %(message)s")
    try:
        app(prog_name="ulpfuzz")
    except InputError as error:
        from fuzzer.triage.block import printable

        print(printable(f"ulpfuzz: {error}"), file=sys.stderr)
        sys.exit(2)
    except Exception:
        # Python's own status for this is 1, which would read as a finding.
        logging.exception("could not go on")
        sys.exit(2)
