"""The commands and their options."""

import logging
import sys
from typing import Annotated

import typer
from typer import Argument, Context, Exit, Option

from fuzzer.cli import flags
from fuzzer.model.quantities import listed, seconds
from fuzzer.model.version import VERSION
from fuzzer.refs.errors import InputError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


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
    context: Context,
    config: flags.Config = None,
    ops: flags.Ops = None,
    backend: flags.Backends = None,
    kernel: flags.Kernels = None,
    dtypes: flags.Dtypes = None,
    direction: flags.Direction = None,
    forms: flags.Forms = None,
    device: flags.Devices = None,
    import_: flags.Imports = None,
    duration: flags.Duration = None,
    cases: flags.Cases = None,
    seed: flags.Seed = None,
    out: flags.Out = None,
    address: flags.Address = None,
    resource: flags.Resources = None,
    accelerator_type: flags.AcceleratorTypes = None,
    label: flags.Labels = None,
    wait: flags.Wait = None,
    workers: flags.Workers = None,
    workers_per_device: flags.WorkersPerDevice = None,
    no_ray: flags.NoRay = None,
    timeout: flags.Timeout = None,
    case_memory: flags.CaseMemory = None,
    worker_memory: flags.WorkerMemory = None,
    huge_offsets: flags.HugeOffsets = None,
    model_sizes: flags.ModelSizes = None,
    metrics_port: flags.MetricsPort = None,
    metrics_host: flags.MetricsHost = None,
    fail_on: flags.FailOn = None,
    known: flags.Known = None,
    junit: flags.Junit = None,
    exit_zero: flags.ExitZero = None,
) -> None:
    """Search for wrong results, and store each one minimized."""
    from fuzzer.cli.campaign import run_campaign
    from fuzzer.cli.options import Given, options_from

    given = Given(context.params)
    with given.naming_keys():
        status = run_campaign(options_from(given))
    raise Exit(status)


@app.command()
def sweep(
    context: Context,
    ops: flags.Ops = None,
    backend: flags.Backends = None,
    kernel: flags.Kernels = None,
    dtypes: Annotated[
        flags.Names, Option(metavar="A,B", help="Default: all of up to 32 bits that it takes.")
    ] = None,
    direction: flags.Direction = None,
    device: flags.Devices = None,
    import_: flags.Imports = None,
    out: flags.Out = None,
    address: flags.Address = None,
    resource: flags.Resources = None,
    accelerator_type: flags.AcceleratorTypes = None,
    label: flags.Labels = None,
    wait: flags.Wait = None,
    workers: flags.Workers = None,
    workers_per_device: flags.WorkersPerDevice = None,
    no_ray: flags.NoRay = None,
    timeout: flags.Timeout = None,
    worker_memory: flags.WorkerMemory = None,
    metrics_port: flags.MetricsPort = None,
    metrics_host: flags.MetricsHost = None,
    fail_on: flags.FailOn = None,
    known: flags.Known = None,
    junit: flags.Junit = None,
    exit_zero: flags.ExitZero = None,
) -> None:
    """Judge a pointwise kernel on every input."""
    from fuzzer.cli.campaign import run_campaign
    from fuzzer.cli.options import Given, options_from

    raise Exit(run_campaign(options_from(Given(context.params), to_sweep=True)))


@app.command()
def verify(
    context: Context,
    files: Annotated[flags.Names, Argument(metavar="PROBLEM SOLUTION...")] = None,
    pairs: Annotated[
        flags.Text, Option(metavar="FILE.csv", help="With the columns problem and solution.")
    ] = None,
    general: Annotated[
        bool, Option("--general", help="Also fail on other shapes, layouts and dtypes.")
    ] = False,
    as_json: flags.AsJson = False,
    dtypes: Annotated[flags.Names, Option(metavar="A,B", help="Default: the problem's.")] = None,
    device: flags.Devices = None,
    import_: flags.Imports = None,
    duration: Annotated[flags.Text, Option(metavar="TIME", help="For each. Default: 20s.")] = None,
    cases: Annotated[flags.Whole, Option(metavar="N", help="For each, at its least sizes.")] = None,
    seed: flags.Seed = None,
    out: flags.Out = None,
    address: flags.Address = None,
    resource: flags.Resources = None,
    accelerator_type: flags.AcceleratorTypes = None,
    label: flags.Labels = None,
    wait: flags.Wait = None,
    workers: flags.Workers = None,
    workers_per_device: flags.WorkersPerDevice = None,
    no_ray: flags.NoRay = None,
    timeout: flags.Timeout = None,
    case_memory: flags.CaseMemory = None,
    worker_memory: flags.WorkerMemory = None,
    fail_on: flags.FailOn = None,
    junit: flags.Junit = None,
    exit_zero: flags.ExitZero = None,
) -> None:
    """Judge solutions of KernelBench or FlashInfer-Bench problems."""
    from fuzzer.cli import verifying
    from fuzzer.cli.options import Given

    raise Exit(verifying.verify(Given(context.params), files or [], pairs, general, as_json))


@app.command("ops")
def list_ops(
    backend: Annotated[flags.Text, Option(metavar="NAME", help="Only those that it has.")] = None,
    as_json: flags.AsJson = False,
) -> None:
    """List the ops, each as its kernel is called."""
    from fuzzer.cli.output import print_json
    from fuzzer.kernels.backends import table_of
    from fuzzer.refs.catalogue import catalogue
    from fuzzer.supervise.survey import has_gradient

    names = table_of(backend.strip().lower()) if backend else catalogue()
    ops = [op for op in catalogue().values() if op.name in names]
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
        print("\n".join(f"{op.family:<20}{op.signature}" for op in ops))


@app.command()
def triage(
    directories: flags.Directories,
    op: Annotated[flags.Names, Option("--op", "--ops", metavar="A,B,GLOB*")] = None,
    backend: Annotated[flags.Names, Option(metavar="A,B", help="Yours is user.")] = None,
    device: Annotated[flags.Names, Option(metavar="A,B", help="As cuda, or as A100.")] = None,
    dtype: Annotated[flags.Names, Option("--dtype", "--dtypes", metavar="A,B")] = None,
    severity: Annotated[flags.Names, Option(metavar="error,edge,accuracy")] = None,
    status: Annotated[flags.Names, Option(metavar="new,known,fixed")] = None,
    cause: Annotated[flags.Names, Option(metavar="A,B", help="As memory, or logic.")] = None,
    known: flags.KnownIfThere = None,
    in_full: Annotated[
        bool, Option("--all", help="List every finding, gap and clean kernel.")
    ] = False,
    sweeps: Annotated[bool, Option("--sweeps", help="Print what sweeps measured instead.")] = False,
    as_json: flags.AsJson = False,
) -> None:
    """List the findings, worst first, and what was not proved."""
    from fuzzer.cli import reading

    wanted = reading.filter_from(op, backend, device, dtype, severity, status, cause)
    if sweeps:
        raise Exit(reading.sweeps(directories, wanted, as_json))
    raise Exit(reading.triage(directories, wanted, known, as_json, in_full))


@app.command()
def show(
    directory: flags.Directory,
    finding: flags.Id,
    full: Annotated[
        bool, Option("--full", help="Dump inputs, expected and actual in full.")
    ] = False,
    known: flags.KnownIfThere = None,
) -> None:
    """Explain one finding."""
    from fuzzer.cli import reading

    raise Exit(reading.show(directory, finding, full, known))


@app.command()
def repro(
    directory: flags.Directory,
    finding: flags.Id,
    pytest: Annotated[bool, Option("--pytest", help="As a test.")] = False,
    markdown: Annotated[bool, Option("--markdown", help="Inside a bug report.")] = False,
    out: Annotated[
        flags.Text, Option(metavar="FILE", help="Write it here, and large inputs beside it.")
    ] = None,
    kernel: flags.OtherKernel = None,
) -> None:
    """Print a script that shows a finding without ulpfuzz."""
    from fuzzer.cli import filing

    raise Exit(filing.repro(directory, finding, pytest, markdown, out, kernel))


@app.command()
def replay(
    directory: flags.Directory,
    finding: Annotated[str | None, Argument(metavar="[ID]", help="Default: every finding.")] = None,
    device: flags.OtherDevice = None,
    backend: Annotated[flags.Text, Option(metavar="NAME", help="Run this one's kernel.")] = None,
    kernel: flags.OtherKernel = None,
    imports: flags.Imports = None,
    timeout: flags.Timeout = None,
    save: Annotated[bool, Option("--save", help="Record the results in the campaign.")] = False,
    bisect: Annotated[bool, Option("--bisect", help="Exit with 125 if it cannot run.")] = False,
    sanitize: Annotated[
        bool, Option("--sanitize", help="Also run memory faults and races under compute-sanitizer.")
    ] = False,
    as_json: flags.AsJson = False,
) -> None:
    """Run stored cases again. The exit status is 1 if one still fails."""
    from fuzzer.cli.replaying import Against, replay_folder

    timeout_s = seconds("--timeout", timeout or "10s")
    against = Against(device, backend, kernel, listed(imports), timeout_s, sanitize)
    raise Exit(replay_folder(directory, finding, against, save, bisect, as_json))


@app.command()
def accept(
    directory: flags.Directory,
    finding: flags.Id,
    reason: Annotated[str, Option(metavar="TEXT", help="Why it may stay, or its ticket.")],
    known: Annotated[
        flags.Text, Option(metavar="FILE", help="Default: ulpfuzz-known.toml.")
    ] = None,
) -> None:
    """Add a finding to a known-issues file."""
    from fuzzer.cli import filing

    raise Exit(filing.accept_finding(directory, finding, reason, known))


@app.command()
def diff(
    old: Annotated[str, Argument(metavar="OLD_DIR")],
    new: Annotated[str, Argument(metavar="NEW_DIR")],
    replay: Annotated[
        bool, Option("--replay", help="Run the old cases that the new campaign did not meet.")
    ] = False,
    device: Annotated[
        flags.Text, Option(metavar="NAME", help="For --replay. Default: the new campaign's.")
    ] = None,
    imports: flags.Imports = None,
    timeout: flags.Timeout = None,
    as_json: flags.AsJson = False,
) -> None:
    """Compare two campaigns. The exit status is 1 if a finding is new or graver."""
    from fuzzer.cli import replaying

    timeout_s = seconds("--timeout", timeout or "10s")
    against = replaying.Against(device, imports=listed(imports), timeout_s=timeout_s)
    raise Exit(replaying.diff(old, new, against if replay else None, as_json))


@app.command()
def report(
    directories: flags.Directories,
    html: Annotated[str, Option(metavar="FILE", help="The page to write.")],
    known: flags.KnownIfThere = None,
) -> None:
    """Write one page, which needs no network, about a campaign."""
    from fuzzer.cli import filing

    raise Exit(filing.report(directories, html, known))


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
