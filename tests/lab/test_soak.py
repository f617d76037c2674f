"""The soak's verdict on an agent that grows. A run in CI is too short to show one."""

import pytest

from lab.soak import growth

AT_FIRST = {"MiB": 46.0, "threads": 12, "descriptors": 24}


@pytest.mark.parametrize(("measure", "grown"), [("MiB", 55), ("threads", 17), ("descriptors", 57)])
def test_lasting_growth_fails_the_soak_and_a_passing_peak_does_not(measure, grown):
    larger = AT_FIRST | {measure: grown}
    assert growth([[AT_FIRST], [larger, larger]]) == [
        f"the agent's {measure} grew from {AT_FIRST[measure]:g} to {grown}"
    ]
    assert growth([[AT_FIRST], [larger, AT_FIRST]]) == []
