"""Values with units, as a recipe writes them."""

import pytest

from megatron_bridge import Steps


def test_steps_are_windows():
    assert [n for n in range(2000) if n in Steps.parse(["3", "7-8, 1k"])] == [3, 7, 8, 1000]
    assert Steps.parse(str(Steps.parse("5-6,9"))) == Steps.parse("5-6, 9")
    for bad in (0, "5-3", "a", "", [], True):
        with pytest.raises(ValueError, match="expected steps from 1 on"):
            Steps.parse(bad)
