"""Memory shared by a child and its supervisor. It still holds the last case after a crash."""

import ctypes

from fuzzer.model.work import CHOICE_BYTES, Recipe
from fuzzer.supervise.watchdog import Activity


class Breadcrumb(ctypes.Structure):
    _fields_ = (
        ("calls", ctypes.c_uint64),  # goes up on entering a kernel and on leaving: odd means inside
        ("extra_s", ctypes.c_double),  # what this call may take beyond the timeout
        ("activity", Activity),
        ("stop", ctypes.c_bool),
        ("noted", ctypes.c_bool),
        ("fill_seed", ctypes.c_uint64),
        ("fill", ctypes.c_int32),
        ("step", ctypes.c_int32),
        ("is_mild", ctypes.c_bool),
        ("choice_bytes", ctypes.c_uint8 * CHOICE_BYTES),
    )

    def note(self, recipe: Recipe) -> None:
        ctypes.memmove(self.choice_bytes, recipe.choice_bytes, CHOICE_BYTES)
        self.fill_seed, self.fill, self.noted = recipe.fill_seed, recipe.fill, True
        self.step, self.is_mild = recipe.step, recipe.is_mild

    def recipe(self) -> Recipe | None:
        recipe = Recipe(
            bytes(self.choice_bytes), self.fill_seed, self.fill, self.step, self.is_mild
        )
        return recipe if self.noted else None

    def __enter__(self) -> None:
        self.calls += 1

    def __exit__(self, *exception: object) -> None:
        self.calls += 1
