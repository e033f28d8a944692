"""Memory shared by a child and its supervisor. It still holds the last case after a crash."""

import ctypes

from fuzzer.model.work import GENOME_BYTES, Recipe


class Breadcrumb(ctypes.Structure):
    _fields_ = (
        ("calls", ctypes.c_uint64),  # goes up on entering a kernel and on leaving: odd means inside
        ("compile_s", ctypes.c_double),  # what this call may take beyond the timeout
        ("stop", ctypes.c_bool),
        ("noted", ctypes.c_bool),
        ("fill_seed", ctypes.c_uint64),
        ("fill", ctypes.c_uint32),
        ("genome", ctypes.c_uint8 * GENOME_BYTES),
    )

    def note(self, recipe: Recipe) -> None:
        ctypes.memmove(self.genome, recipe.genome, GENOME_BYTES)
        self.fill_seed, self.fill, self.noted = recipe.fill_seed, recipe.fill, True

    def recipe(self) -> Recipe | None:
        return Recipe(bytes(self.genome), self.fill_seed, self.fill) if self.noted else None

    def __enter__(self) -> None:
        self.calls += 1

    def __exit__(self, *exception: object) -> None:
        self.calls += 1
