"""An op declared twice would hide one of its declarations."""

import pytest

from fuzzer.refs.ops import Family, Pointwise, by_name


def family_with_abs(name):
    family = Family(name)

    @family.pointwise(Pointwise(abs))
    def abs_(input):
        return abs(input)

    return family


def test_a_name_in_two_families_is_an_error_that_names_both():
    with pytest.raises(ValueError, match="'abs' is declared twice, in first and in second"):
        by_name([family_with_abs("first"), family_with_abs("second")])


def test_a_name_twice_in_one_family_is_an_error():
    family = family_with_abs("only")
    assert list(by_name([family])) == ["abs"]
    family.pointwise(Pointwise(abs))(family.ops[0].reference)
    with pytest.raises(ValueError, match="'abs' is declared twice"):
        by_name([family])
