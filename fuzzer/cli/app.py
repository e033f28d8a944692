"""The commands and their options."""

import logging
import sys
from typing import Annotated

import typer
from typer import Argument, Context, Exit, Option

from fuzzer.cli import flags
from fuzzer.cli.parsing import listed, seconds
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
    metrics_port: flags.MetricsPort = None,
    metrics_host: flags.MetricsHost = None,
    fail_on: flags.FailOn = None,
) -> None:
    """Search for wrong results, and store each one minimized."""
    from fuzzer.cli.campaign import run_campaign
    from fuzzer.cli.options import Given, options_from

    given = Given(context.params)
    with given.naming_keys():
        status = run_campaign(options_from(given))
    raise Exit(status)


@app.command("ops")
def list_ops(
    backend: Annotated[str, Option(metavar="NAME", help="Only those that it has.")] = "torch",
    as_json: flags.AsJson = False,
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
def triage(directory: flags.Directory, as_json: flags.AsJson = False) -> None:
    """List a campaign's findings, worst first."""
    from fuzzer.cli import reading

    raise Exit(reading.triage(directory, as_json))


@app.command()
def show(
    directory: flags.Directory,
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
    directory: flags.Directory,
    finding: Annotated[str | None, Argument(metavar="[ID]", help="Default: every finding.")] = None,
    device: Annotated[
        str | None, Option(metavar="NAME", help="Default: the one it failed on.")
    ] = None,
    imports: flags.Imports = None,
    timeout: flags.Timeout = None,
) -> None:
    """Run stored cases again. The exit status is 1 if one still fails."""
    from fuzzer.cli import reading

    timeout_s = seconds("--timeout", timeout or "10s")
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
