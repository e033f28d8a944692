"""How long a kernel takes, to foresee the cases that it cannot finish in time."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from fuzzer.execute.kernel import Kernel
from fuzzer.model.case import Case

_ALWAYS = 64  # rows or elements: the time of so small a case is all overhead
_SETTLED = 32  # calls


def _work(case: Case) -> tuple[int, int]:
    """Elements and rows. A kernel's time goes with one or the other."""
    shapes = [(t.values.size, t.shape[-1] if t.shape else 1) for t in case.tensors.values()]
    return max(size for size, _ in shapes), max(size // max(width, 1) for size, width in shapes)


@dataclass
class Pace:
    """The least time for each unit of work. A call that compiled, or was held up, never counts."""

    _unit_s: list[float] = field(default_factory=lambda: [float("inf")] * 2)
    _most: tuple[int, ...] = (0, 0)  # work in one call
    _calls: int = 0

    def observe(self, case: Case, seconds: float, calls: int = 1) -> None:
        """`seconds` is for one call. Any one observation may have compiled."""
        self._calls += calls if self._calls else 1
        pairs = zip(self._unit_s, work := _work(case), strict=True)
        self._unit_s = [min(best, seconds / max(amount, 1)) for best, amount in pairs]
        self._most = tuple(map(max, self._most, work))

    def is_new(self, case: Case) -> bool:
        """Whether it is so much larger than all that was timed as to change the forecast."""
        return any(amount > 2 * most for amount, most in zip(_work(case), self._most, strict=True))

    @property
    def is_settled(self) -> bool:
        """Before that the calls were mostly overhead, and the forecast is far too long."""
        return self._calls >= _SETTLED

    def forecast_s(self, case: Case) -> float:
        pairs = zip(self._unit_s, _work(case), strict=True)
        if self._calls < 2:  # the first may have compiled
            return 0
        return max(unit_s * amount * (amount > _ALWAYS) for unit_s, amount in pairs)


_PACES: WeakKeyDictionary[Kernel, dict[str, Pace]] = WeakKeyDictionary()


def pace_of(kernel: Kernel, device: str) -> Pace:
    """Kept for as long as the kernel is, since a batch is short."""
    return _PACES.setdefault(kernel, {}).setdefault(device, Pace())
