"""The fuzz targets stay runnable without atheris."""

import random
from importlib import import_module

import pytest

from fuzz import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_invariants_hold_for_the_seeds_and_their_mutations(name):
    target, chance = import_module(f"fuzz.{name}"), random.Random(name)
    for seed in target.SEEDS:
        target.check(seed)
        for _ in range(100):
            start = chance.randrange(len(seed))
            end = start + chance.randrange(3)
            target.check(seed[:start] + chance.randbytes(chance.randrange(3)) + seed[end:])
