import pytest
import torch
from goldfish import Goldfish

from megatron_bridge.testing import assert_verified, tiny_recipe


def text(length):
    return torch.randint(256, (1, length), generator=torch.Generator().manual_seed(0))


def test_one_token_in_four_is_left_out():
    share = Goldfish(one_in=4).left_out(text(20_000)).float().mean()
    assert share == pytest.approx(0.25, abs=0.01)


def test_a_passage_loses_the_same_tokens_wherever_it_starts():
    hook, tokens = Goldfish(context=13), text(200)
    assert torch.equal(hook.left_out(tokens)[:, 50 + 12 :], hook.left_out(tokens[:, 50:])[:, 12:])


def test_the_run_is_the_same_in_any_layout_and_after_a_resume(tmp_path):
    assert_verified(tiny_recipe(tmp_path, ["hooks.goldfish.one_in=3"]))
