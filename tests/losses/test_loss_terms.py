"""Terms and their weights, without a model."""

import math

import pytest
import torch

from megatron_bridge import InputError
from megatron_bridge.losses import RegressionTerm, ZLoss


@pytest.mark.parametrize("factor", [math.nan, math.inf])
def test_a_factor_must_be_finite_as_a_weight_must(factor):
    with pytest.raises(InputError, match="Give a finite number"):
        factor * (ZLoss() + ZLoss())


def test_a_regression_term_without_its_formula_says_so():
    class Forgetful(RegressionTerm):
        pass

    with pytest.raises(InputError, match="Forgetful must define elementwise"):
        Forgetful().elementwise(torch.zeros(1), torch.zeros(1))
