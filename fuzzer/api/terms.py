"""What `verify` settles about a pair, where `check` infers it or leaves it open."""

from dataclasses import dataclass

from fuzzer.api.module_state import Matching


@dataclass(frozen=True)
class Terms:
    name: str  # of the op
    matching: Matching
    is_general: bool  # shapes vary, and updated inputs and buffers are judged
    keeps_integers: bool = False  # they constrain each other, as a page table's do
    mutates: tuple[str, ...] = ()  # inputs that the kernel may overwrite
