"""A recipe with thousands of weighted sources is stored, read back, trained and resumed."""

from support import fit

from megatron_bridge import Recipe


def test_two_thousand_weighted_sources_train_and_resume(workspace, monkeypatch):
    monkeypatch.setenv("DATA", str(workspace.folder))
    lines = [f"  - {{path: '${{oc.env:DATA}}/train.txt', weight: {n + 1}}}" for n in range(2000)]
    text = "\n".join(["base: recipe.yaml", "data:", "  prefetch: 0", "  train:", *lines])
    recipe = Recipe.load(workspace.write("many.yaml", text), ["train.train_iters=1"])
    fit(recipe)
    stored = Recipe.load(recipe.run_dir / "recipe.yaml", ["train.train_iters=2"])
    assert stored.data == recipe.data
    assert stored.data.train[-1].weight == 2000
    assert fit(stored)[0].result.step == 2
