"""Blends, packing, chats and streams in real runs, and the commands that prepare and show them."""

import functools
import json
import signal
from collections import defaultdict

import datasets
import pytest
from jobs import TRAIN, Job, paced, steps_done, wait_until
from support import (
    DP2,
    PP2_DP2,
    PP2_VPP2,
    TP2,
    Probe,
    command,
    documents,
    json_lines,
    on_ranks,
    read_status,
    saved_steps,
)

from megatron_bridge import InputError, Recipe, RecipeError, Trainer, evaluate_checkpoint
from megatron_bridge.planning.plan import open_data
from megatron_bridge.planning.replay import samples_of_step
from megatron_bridge.testing import Interrupt

CHATS = [
    {"prompt": f"{number} + {number}?", "completion": str(2 * number)} for number in range(40, 60)
]


class Rows(Probe):
    """Keeps each row that reaches the loss, under its step."""

    def on_loss_computed(self, event):
        batch, totals = event.batch, (event.token_losses * event.batch.loss_mask).sum(1)
        fields = batch.sample_ids, batch.source_ids, batch.tokens, totals, batch.loss_mask.sum(1)
        if event.run.ranks.tp_rank == 0:
            rows = zip(*(each.tolist() for each in fields), strict=True)
            self._seen += [(event.step, *row) for row in rows if row[0] >= 0]


def rows_by_step(outcomes):
    """In the order of the global batch. A step that was done again counts as done last."""
    steps = defaultdict(list)
    for outcome in outcomes:
        for step, *row in outcome.seen:
            steps[step].append(row)
    return steps


def tokens_by_step(outcomes):
    return {step: [row[:3] for row in rows] for step, rows in rows_by_step(outcomes).items()}


@pytest.fixture(scope="module")
def blend(shared_workspace):
    folder, write = shared_workspace.folder, shared_workspace.write
    (folder / "web").mkdir()
    for number in range(3):
        texts = documents(4 + 5 * number, seed=number)
        datasets.Dataset.from_dict({"text": texts}).to_parquet(
            folder / f"web/train-{number}.parquet"
        )
    sums = write("sums.jsonl", "\n".join(map(json.dumps, CHATS)))
    books = write("books.jsonl", json_lines(documents(9, seed=9)))
    train = [
        {"path": f"hf:{folder}/web", "streaming": True, "weight": 2},
        {"path": sums, "weight": {0: 1, 40: 3}},
        {"path": books, "weight": 1},
    ]
    data = {"train": train, "valid": [sums, books], "packing": True, "shuffle_buffer": 5}
    return {"data": data, "train.train_iters": 12, "optimizer.lr": 1e-3}


@pytest.fixture(scope="module")
def unbroken(shared_workspace, blend):
    return shared_workspace.fit(blend, hooks=[Rows()])


@pytest.mark.slow
@pytest.mark.engine
def test_a_packed_blend_with_a_stream_resumes_on_any_ranks(shared_workspace, blend, unbroken):
    run, seen = {"run_dir": shared_workspace.folder / "carried"}, {}
    for stop, layout in [(2, DP2), (5, (3, {})), (7, PP2_VPP2), (10, PP2_DP2), (12, TP2)]:
        outcomes = shared_workspace.fit(
            blend, run, layout=layout, hooks=[Interrupt(at=stop), Rows()]
        )
        seen |= tokens_by_step(outcomes)
    assert seen == tokens_by_step(unbroken)
    for line, expected in zip(outcomes[0].history, unbroken[0].history, strict=True):
        assert line == pytest.approx(expected, rel=1e-4)
    assert line["source/web/epochs"] >= 1


def test_each_source_reports_its_loss_and_epochs(unbroken):
    (outcome,), given = unbroken, defaultdict(int)
    corpus = open_data(outcome.result.directory / "recipe.yaml", ())[1]
    sizes = {part.name: part.size for part in corpus.splits["train"][1:]}
    for line, rows in zip(outcome.metrics, rows_by_step(unbroken).values(), strict=True):
        for source, name in enumerate(["web", "sums", "books"]):
            own = [row for row in rows if row[1] == source]
            loss = sum(row[3] for row in own) / sum(row[4] for row in own)
            assert line[f"source/{name}/loss"] == pytest.approx(loss, rel=1e-5)
            given[name] += len(own)
            if name in sizes:
                assert line[f"source/{name}/epochs"] == given[name] / sizes[name]
        assert 0 < line["data_wait_seconds"] < 8 * 16 / line["tokens_per_second"]
    assert dict(given) == pytest.approx(
        {"web": 20 + 56 / 3, "sums": 38, "books": 10 + 56 / 6}, abs=1
    )
    for name in sizes:
        alone = evaluate_checkpoint(
            outcome.checkpoint(), {"data.valid": outcome.result.directory.parent / f"{name}.jsonl"}
        )
        assert line[f"val/source/{name}/loss"] == pytest.approx(alone["val/loss"], rel=1e-5)


class RollBackOnce(Probe):
    rewinds = False

    def on_step_end(self, event):
        if event.step == 7 and not event.run.rollbacks:
            event.run.request_rollback("a test asked")


def test_a_rollback_skips_a_stretch_of_the_stream_and_data_shows_it(
    shared_workspace, blend, unbroken
):
    settings = {"hooks.checkpoint": {"every": 4, "background": False}, "train.train_iters": 9}
    (outcome,) = shared_workspace.fit(blend, settings, hooks=[RollBackOnce(), Rows()])
    expected = tokens_by_step(unbroken)
    assert [list(row[1:4]) for row in outcome.seen] == [
        r for step in range(1, 13) for r in expected[step]
    ]
    recipe, corpus = open_data(outcome.result.directory / "recipe.yaml", ())
    for step, was in [(1, 1), (4, 4), (5, 8), (9, 12)]:
        shown = samples_of_step(recipe, corpus, step)
        padded = [each.tokens + [0] * (16 - len(each.tokens)) for each in shown]
        assert padded == [row[2] for row in expected[was]]


def test_a_resume_takes_new_weights_for_the_future_alone(workspace):
    files = [workspace.text_of(30, "a.txt"), workspace.text_of(20, "b.txt")]

    def fit(weight, steps, **data):
        train = [{"path": files[0], "weight": weight}, {"path": files[1], "weight": 1}]
        settings = {"run_dir": workspace.folder / "run", "train.train_iters": steps}
        return workspace.fit(settings, {"data": {"train": train, **data}})[0].result.metrics

    fit(1, 2)
    with pytest.raises(RecipeError, match=r"given \[8, 8\].*be \[12, 4\].*\{0: OLD, 16: NEW\}"):
        fit(3, 4)
    with pytest.raises(RecipeError, match=r"data.train: .*a.txt \(tokens 0 to 481.* -> .*, packed"):
        fit(1, 4, packing=True)
    assert fit({0: 1, 16: 3}, 4)["source/a/epochs"] == (8 + 12) / 30


@pytest.mark.parametrize("family", ["gpt", "llama"])
def test_a_packed_batch_has_the_loss_of_its_documents_one_by_one(workspace, family):
    texts = [text[:16] for text in documents(12)]
    path = workspace.write("a.jsonl", json_lines(texts))
    rows = len(
        open_data(workspace.file, {"data.train": path, "data.packing": True})[1]
        .splits["train"][0]
        .content
    )
    model = {"model": {"family": family, "init_method_std": 0.3}, "train.micro_batch_size": 1}
    packed, alone = (
        workspace.fit(
            model,
            {
                "data": {"train": path, **data},
                "train.global_batch_size": size,
                "train.train_iters": 1,
            },
        )[0].result.metrics
        for data, size in [({"packing": True}, rows), ({"whole_documents": True}, len(texts))]
    )
    assert rows < len(texts)
    for name in ("loss", "grad_norm"):
        assert packed[name] == pytest.approx(alone[name], rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": {"train_iters": None, "train_epochs": 1}}, "train_epochs: the length of a str"),
        ({"hooks.checkpoint.every": "1 epoch"}, "hooks.checkpoint.every: a stream's length is unk"),
        ({"data.split": [9, 1]}, "data.split cannot divide a stream"),
    ],
)
def test_what_needs_a_length_is_refused_for_a_stream(workspace, settings, message):
    with pytest.raises(RecipeError, match=message):
        workspace.fit({"data.train": {"path": workspace.text_of(9), "streaming": True}}, settings)


OWN_DATA = """
import torch

class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, index):
        return torch.randint(257, (17,))
"""


@pytest.mark.slow
def test_a_signal_to_a_job_with_loader_workers_saves_and_leaves_nothing(workspace):
    source = f"{workspace.write('own.py', OWN_DATA)}:Noise"
    settings = {"data.train": source, "data.split": [8, 2], "model.dropout": 0.1}
    arguments = ["recipe.yaml", *(f"{key}={value}" for key, value in settings.items())]
    arguments += ["train.train_iters=999", "data.workers=2", paced(workspace), "--nproc=2"]
    with Job([*TRAIN, *arguments], workspace.folder) as job:
        wait_until(lambda: steps_done(workspace.folder / "run"))
        job.send_to_all(signal.SIGTERM)
        assert job.wait() == 0
    status = read_status(workspace.folder / "run")
    assert (status["state"], saved_steps(workspace.folder / "run")) == (
        "interrupted",
        str(status["step"]),
    )
    settings |= {"train.train_iters": 999, "hooks.evaluation": False}
    resumed, without_workers = (
        workspace.fit(settings, run, layout=DP2, hooks=[Interrupt(at=status["step"] + 2)])[0]
        for run in ({"run_dir": workspace.folder / "run"}, {})
    )
    assert resumed.history == without_workers.history
    with pytest.raises(InputError, match="nothing that a run names is imported"):
        evaluate_checkpoint(workspace.folder / "run")
    assert evaluate_checkpoint(workspace.folder / "run", {"data.train": source})["val/loss"] > 5


def test_datasets_from_python_replace_the_recipes_splits(workspace):
    stream = datasets.Dataset.from_dict({"text": documents(40)}).to_iterable_dataset(num_shards=4)
    recipe = workspace.recipe({"data.split": [9, 1]})
    result = Trainer(recipe, datasets={"train": stream, "valid": [[1, 2, 3]]}).fit()
    assert result.progress.epoch_size is None
    again = evaluate_checkpoint(result.directory, datasets={"valid": [[1, 2, 3]]})
    assert again["val/loss"] == result.metrics["val/loss"]
    assert (
        Recipe.load(result.directory / "recipe.yaml").to_dict()["data"]["train"] == "python:train"
    )


def fit_on_own_data(recipe, placement):
    texts = documents(30, seed=placement.rank)
    return Trainer(recipe, datasets={"train": texts}, placement=placement).fit()


@pytest.mark.slow
def test_ranks_that_hold_different_data_are_refused(workspace):
    with pytest.raises(InputError, match="rank 1 has other data or another tokenizer than rank 0"):
        on_ranks(functools.partial(fit_on_own_data, workspace.recipe()), 2)


def test_data_shows_a_step_as_text_with_its_origins(workspace):
    chat = {"prompt": "2+2\x1b[2J", "completion": "4"}
    path = workspace.write("a.jsonl", f"\n{json.dumps(chat)}\n\n" + json_lines(["[b]x\ny"]))
    settings = [f"data.train={path}", "data.packing=true", "train.global_batch_size=1"]
    shown = command("data", workspace.file, *settings, "--step=3")
    assert shown.stdout.splitlines() == [
        "row 0: sample 0, from a",
        f"  {path}, line 2",
        "    | ⟦2+2\\x1b[2J⟧4<eod>",
        f"  {path}, line 4",
        "    | [b]x",
        "    | y<eod>",
    ]
    late = command("data", workspace.file, *settings, "--step=5")
    assert (late.returncode, late.stderr) == (
        2,
        "error: the run ends at step 4. Give a step up to that.\n",
    )


def test_prepare_writes_megatron_files_that_train_like_the_text(workspace):
    out = workspace.folder / "out"
    done = command("prepare", workspace.file, "data.split=[9,1]", "--check", "--megatron", out)
    assert done.stdout.splitlines()[:2] == [
        "train  train: 1,124 samples",
        "valid  train: 125 samples",
    ]
    (text,), (indexed,) = workspace.fit(), workspace.fit({"data.train": out / "train_train"})
    assert indexed.history == text.history
    again = command("prepare", workspace.file, "--megatron", out)
    assert again.returncode == 2
    assert "train_train.bin exists" in again.stderr
