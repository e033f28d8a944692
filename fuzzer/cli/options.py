"""The options of a campaign: those of its file, with the flags over them."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from fuzzer.campaign.schedule import Budget
from fuzzer.cli.campaign_file import read_campaign_file
from fuzzer.cluster.placement import Request
from fuzzer.cluster.session import is_ray_job, out_of_job_folder
from fuzzer.model.case import DIRECTIONS
from fuzzer.model.quantities import listed, seconds, size_in_bytes
from fuzzer.model.selection import Selection
from fuzzer.model.sweep import SWEPT_DTYPES
from fuzzer.model.verdict import SEVERITIES
from fuzzer.model.work import FORMS, MAX_WORKERS, Settings
from fuzzer.refs.dtypes import ANY_CASE_DTYPE, DTYPES, parse_dtype
from fuzzer.refs.errors import InputError, concerning, known_word
from fuzzer.triage.known import Known, read_known

T = TypeVar("T")

_CLUSTER_ONLY = ("resource", "accelerator-type", "label", "wait")
_FOREVER = ("forever", "inf")


@dataclass(frozen=True)
class Options:
    selection: Selection
    settings: Settings
    budget: Budget
    request: Request
    seed: int | None
    out: str
    out_is_dated: bool  # so the same command would not find it again
    address: str | None
    no_ray: bool
    metrics_host: str
    metrics_port: int | None
    fail_on: str
    known: Known
    junit: str | None
    exit_zero: bool


class Given:
    """By the flags' names, without their dashes."""

    def __init__(self, flags: Mapping[str, Any]) -> None:
        typed = {
            name.removesuffix("_").replace("_", "-"): value
            for name, value in flags.items()
            if value not in (None, (), [])
        }
        self.file = Path(os.path.expanduser(typed["config"])) if "config" in typed else None
        filed = read_campaign_file(self.file) if self.file else {}
        # A flag that says where to run takes the place of all that the file says about it.
        overruled = ["address", *_CLUSTER_ONLY] if typed.get("no-ray") else []
        overruled += ["no-ray"] if "address" in typed else []
        self._filed = {k: v for k, v in filed.items() if k not in typed and k not in overruled}
        self._values = self._filed | typed

    def get(self, key: str, read: Callable[[str, Any], T], default: T) -> T:
        """`read` gets the option's name as it was typed, and the value."""
        if key not in self._values:
            return default
        with concerning(key):
            return read(key if key in self._filed else f"--{key}", self._values[key])

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def base_of(self, key: str) -> str:
        """A path in a campaign file starts from that file's folder."""
        return os.path.dirname(self.file) if self.file and key in self._filed else ""

    def path(self, key: str) -> str | None:
        text = self.get(key, _plain, "")
        if not text or "://" in text:
            return text or None
        return os.path.join(self.base_of(key), os.path.expanduser(text))

    @contextmanager
    def naming_keys(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if error.option not in self._filed:
                raise
            key = "" if str(error).startswith(f"{error.option} ") else f"{error.option}: "
            raise InputError(f"{self.file}: {key}{error}") from None


def _plain(_: str, value: T) -> T:
    return value


def _names(option: str, values: list[str]) -> tuple[str, ...]:
    if not (names := listed(values)):
        raise InputError(f"{option} names nothing; leave it out to take the default")
    return names


def _lowered(option: str, values: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.lower() for name in _names(option, values)))


def _within(low: int, high: int) -> Callable[[str, int], int | None]:
    def read(option: str, number: int) -> int:
        if not low <= number <= high:
            raise InputError(f"{option} {number} is out of range; give {low} to {high:,}")
        return number

    return read


def _duration(option: str, text: str) -> float:
    return math.inf if text.strip().lower() in _FOREVER else seconds(option, text)


def _memory(least_mib: int) -> Callable[[str, str], int]:
    def read(option: str, text: str) -> int:
        if (size := size_in_bytes(option, text)) < least_mib * 2**20:
            raise InputError(f"{option} {text!r} is too little; give {least_mib}MiB or more")
        return size

    return read


def _dtypes(among: tuple[str, ...]) -> Callable[[str, list[str]], tuple[str, ...]]:
    def read(option: str, values: list[str]) -> tuple[str, ...]:
        chosen = {parse_dtype(name, among) for name in _names(option, values)}
        return tuple(dtype for dtype in DTYPES if dtype in chosen)

    return read


def _forms(_: str, values: list[str]) -> frozenset[str]:
    return frozenset(known_word("form", form, FORMS) for form in listed(values))


def _resources(option: str, values: list[str]) -> tuple[tuple[str, str], ...]:
    parts = (text.partition("=") for text in _names(option, values))
    return tuple((name, device.lower()) for name, _, device in parts)


def _labels(option: str, values: list[str]) -> tuple[tuple[str, str], ...]:
    for text in (texts := _names(option, values)):
        if "=" not in text[1:]:
            raise InputError(f"{option} {text!r} has no value; write it as KEY=VALUE")
    return tuple(text.partition("=")[::2] for text in texts)


def _address(option: str, text: str) -> str | None:
    if not text.strip():
        raise InputError(f"{option} is empty; give auto or HOST:PORT, or leave it out")
    return text.strip()


def options_from(given: Given, to_sweep: bool = False) -> Options:
    no_ray = given.get("no-ray", _plain, False)
    address = given.get("address", _address, "auto" if is_ray_job() and not no_ray else None)
    if address and no_ray:
        raise InputError("--address joins a Ray cluster and --no-ray uses none; leave one out")
    if not address and (key := next((key for key in _CLUSTER_ONLY if key in given), None)):
        raise InputError(f"--{key} chooses among a cluster's nodes; give --address too")
    selection = replace(_selection(given, remote=bool(address)), to_sweep=to_sweep)
    cases = given.get("cases", _within(1, 2**53), None)
    name = given.file.stem if given.file else f"{datetime.now():%Y%m%d-%H%M%S}"
    out = given.path("out") or f"ulpfuzz-out/{name}"
    junit = given.path("junit")
    return Options(
        selection=selection,
        settings=_settings(given, selection),
        budget=Budget(
            given.get("duration", _duration, math.inf if cases or to_sweep else 60),
            cases or math.inf,
        ),
        request=Request(
            resources=given.get("resource", _resources, ()),
            types=given.get("accelerator-type", _names, ()),
            labels=given.get("label", _labels, ()),
            per_device=given.get("workers-per-device", _within(1, 64), None),
            workers=given.get("workers", _within(1, MAX_WORKERS), None),
            wait_s=given.get("wait", _duration, 0.0),
        ),
        seed=given.get("seed", _within(0, 2**63 - 1), None),
        out=out if "://" in out else out_of_job_folder(out),
        out_is_dated="out" not in given and not given.file,
        address=address,
        no_ray=no_ray,
        metrics_host=given.get("metrics-host", _plain, "127.0.0.1"),
        metrics_port=given.get("metrics-port", _within(0, 65535), None),
        fail_on=given.get("fail-on", lambda _, v: known_word("severity", v, SEVERITIES), "error"),
        known=given.get("known", lambda *_: read_known(given.path("known")), Known()),
        junit=junit and out_of_job_folder(junit),
        exit_zero=given.get("exit-zero", _plain, False),
    )


def _selection(given: Given, remote: bool) -> Selection:
    return Selection(
        ops=given.get("ops", _names, ()),
        kernels=given.get("kernel", lambda _, texts: tuple(texts), ()),
        backends=given.get("backend", _lowered, ()),
        directions=given.get(
            "direction", lambda _, v: (known_word("direction", v, DIRECTIONS),), DIRECTIONS
        ),
        devices=given.get("device", _lowered, ()),
        remote=remote,
        base=given.base_of("kernel"),
    )


def _settings(given: Given, selection: Selection) -> Settings:
    return Settings(
        dtypes=given.get(
            "dtypes", _dtypes(SWEPT_DTYPES if selection.to_sweep else ANY_CASE_DTYPE), ()
        ),
        forms=given.get("forms", _forms, Settings.forms),
        timeout_s=given.get("timeout", seconds, Settings.timeout_s),
        case_memory_bytes=given.get("case-memory", _memory(1), Settings.case_memory_bytes),
        is_case_memory_firm="case-memory" in given,
        screens=given.get("fail-on", _plain, "").strip().lower() != "accuracy",
        worker_memory_bytes=given.get("worker-memory", _memory(512), 0),
        huge_offsets=given.get("huge-offsets", _plain, False),
        model_sizes=given.get("model-sizes", _plain, False),
        imports=given.get("import", _names, ()),
        backends=selection.backends,
        has_users_kernels=bool(selection.kernels),
    )
