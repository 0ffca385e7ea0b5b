import random
from functools import cache

import pytest

from dualtrain.memory.solver.search import LEVELS, Option, Search


@pytest.mark.parametrize("seed", range(20))
def test_it_finds_the_least_work_of_all_choices(seed):
    chance, steps = random.Random(seed), 6
    options = [
        Option(start, start + 1, chance.randint(0, 40), chance.randint(1, 50), chance.randint(10, 70))
        for start in range(steps)
        for _ in range(2)
    ]
    options += [
        Option(a, b, chance.randint(0, 10), 8 * (b - a), None) for a in range(steps) for b in range(a + 2, steps)
    ]

    @cache
    def outcomes(start, stop):
        """Every pair of a peak and a work."""
        found = {(0, 0)} if start == stop else set()
        for each in (each for each in options if each.start == start and each.stop + (each.need is None) <= stop):
            own = outcomes(start, each.stop) if each.need is None else {(each.need, 0)}
            kept = each.kept * (each.stop < stop)
            found |= {(max(a, kept + c), each.work + b + d) for a, b in own for c, d in outcomes(each.stop, stop)}
        return found

    search, least = Search(options, steps, LEVELS - 1), min(outcomes(0, steps))[0]
    assert search.least_bytes() == least
    for budget in (least, least + 20, 400):
        chosen = search.within(budget)
        assert max(before + each.need for each, before in chosen if each.need is not None) <= budget
        assert sum(each.work for each, _ in chosen) == min(work for peak, work in outcomes(0, steps) if peak <= budget)
