"""Which findings `triage` lists, under which headings."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from fuzzer.model.causes import CAUSES
from fuzzer.triage.standing import Standing

_ALL_UP_TO = 30  # findings
_OF_EACH_CAUSE = 4
_OF_THE_GRAVEST = 12  # memory faults, and crashes


def listing(standings: Sequence[Standing], in_full: bool) -> Iterator[str | Standing]:
    """Headings and findings. Of a long list, only the first of the gravest severity."""
    groups: defaultdict[str, defaultdict[str, list[Standing]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for standing in standings:
        groups[standing.finding.severity][standing.finding.cause].append(standing)
    in_full |= len(standings) <= _ALL_UP_TO
    for position, (severity, by_cause) in enumerate(groups.items()):
        if position and not in_full:
            counts = Counter({cause: len(own) for cause, own in by_cause.items()}).most_common()
            yield f"{severity}: " + ", ".join(f"{count:,} {cause}" for cause, count in counts)
            continue
        for cause, own in by_cause.items():
            most = _OF_THE_GRAVEST if cause in ("memory", "crash") else _OF_EACH_CAUSE
            shown = own if in_full else own[:most]
            count = f"{len(own):,}" if len(shown) == len(own) else f"{len(shown)} of {len(own):,}"
            yield f"{cause} ({count}): {CAUSES.get(cause, '')}"
            yield from shown
    if not in_full:
        yield "--cause NAME lists one class in full, and --all every finding"
