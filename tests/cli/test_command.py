"""The command, as a user runs it."""

import contextlib
import os
import pty
import re
import subprocess
import sys

import pytest
from jobs import reserved_port
from support import command, read_metrics, read_status

from megatron_bridge import Recipe

HOOKS = """
from pathlib import Path
from megatron_bridge import Hook

class Misspelt(Hook):
    def on_step_ends(self, event): ...

class Notes(Hook):
    file: Path
    limit: int = 1

    def on_train_start(self, event):
        self.file.write_text(repr(self.limit))

class Raises(Hook):
    def on_step_end(self, event):
        if event.run.ranks.rank == event.run.ranks.world_size - 1:
            raise OSError("planted")
"""


def run_without_torch(workspace, *arguments):
    finished = command(*arguments, cwd=workspace.folder, python=["-X", "importtime"])
    imports = re.findall(r"^import time:.*\| +(\S+)$", finished.stderr, re.MULTILINE)
    assert "megatron_bridge.cli" in imports
    assert not {"torch", "transformers", "megatron"} & set(imports)
    finished.stderr = re.sub(
        r"^(import time:|Tokenising ).*\n", "", finished.stderr, flags=re.MULTILINE
    )
    return finished


def test_help_needs_no_torch(workspace):
    assert "train" in run_without_torch(workspace, "--help").stdout
    assert "--nproc" in run_without_torch(workspace, "train", "--help").stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model.num_layer=2"], "model.num_layer: unknown key. Did you mean num_layers?"),
        (["hooks.mine.type=my_hooks.py:Misspelt"], "matches no event. Did you mean on_step_end?"),
        (["train.global_batch_size=6", "--nproc=2"], "Use a multiple of 4, or change train.micro"),
        (["parallel.pp=3", "--nproc=3"], "4 layers do not divide into 3 stages"),
        (["parallel.tp=2"], "Start it with --nproc 2"),
        (["data.train=absent.txt"], "absent.txt. Correct the path."),
        (["data.train=empty.txt"], "empty.txt is empty."),
        (["data.train=blank.txt"], "blank.txt holds no text."),
        (["model.seq_length=50k"], "Give more text, or lower model.seq_length."),
        (["scheduler.lr_warmup_samples=8"], "lr_warmup_samples and train.train_iters mix"),
        (["run_dir=train.txt/run"], "train.txt is a file, not a folder."),
        (["lr", "1"], "'lr' is not an override."),
    ],
)
def test_a_bad_recipe_gets_one_message_and_no_run_folder(workspace, arguments, message):
    workspace.write("my_hooks.py", HOOKS)
    workspace.write("empty.txt", "")
    workspace.write("blank.txt", "\ufeff\r\n \n")
    finished = run_without_torch(workspace, "train", "recipe.yaml", *arguments)
    assert (finished.returncode, finished.stdout) == (2, "")
    (line,) = finished.stderr.splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert not (workspace.folder / "run").exists()


def test_all_of_a_recipes_problems_come_together(workspace):
    faults = ["optimizer.lrr=1", "parallel.pp=3", "data.valid=absent.txt", "hooks.console.evry=2"]
    finished = run_without_torch(workspace, "train", "recipe.yaml", *faults, "--nproc=3")
    assert finished.returncode == 2
    keys = re.findall(r"^  - ([\w.]+):", finished.stderr, re.MULTILINE)
    assert sorted(keys) == ["data.valid", "hooks.console.evry", "model.num_layers", "optimizer.lrr"]


@pytest.mark.engine
def test_tiny_prints_a_summary_and_plain_lines_and_no_warning(tmp_path):
    finished = command(
        "train", "tiny", "train.train_iters=6", "hooks.evaluation.samples=8", cwd=tmp_path
    )
    assert finished.returncode == 0, finished.stderr
    assert finished.stderr in ("", "Tokenising builtin:python\n")
    assert "llama, 771.3k parameters" in finished.stdout
    assert re.search(
        r"^hooks +watchdog, console, metrics_file, .*evaluation", finished.stdout, re.MULTILINE
    )
    assert re.search(
        r"^step 6/6  loss \S+  lr \S+  \S+ tokens/s  0:00:00 left$", finished.stdout, re.MULTILINE
    )
    assert "\x1b" not in finished.stdout
    lines = read_metrics(tmp_path / "runs/tiny")
    assert lines[-1]["val/loss"] < lines[0]["loss"] - 0.5
    assert {
        "step",
        "samples",
        "tokens",
        "loss",
        "lr",
        "grad_norm",
        "skipped",
        "tokens_per_second",
    } <= set(lines[0])
    assert read_status(tmp_path / "runs/tiny")["state"] == "finished"


@pytest.mark.slow
def test_nproc_torchrun_and_the_saved_recipe_all_give_the_same_run(workspace, tmp_path_factory):
    (expected,) = workspace.fit()
    workspace.write("my_hooks.py", HOOKS)
    notes = "hooks.notes={type: my_hooks.py:Notes, file: notes.txt, limit: 1e6}"
    arguments = [
        "train",
        "recipe.yaml",
        notes,
        "hooks.console=true",
        "parallel.pp=2",
        "--nproc",
        "2",
    ]
    finished = command(*arguments, cwd=workspace.folder)
    assert (finished.returncode, finished.stderr) == (0, "")
    assert finished.stdout.count("Finished at step 4") == 1
    assert (workspace.folder / "notes.txt").read_text() == "1000000"
    (workspace.folder / "notes.txt").unlink()

    elsewhere = tmp_path_factory.mktemp("elsewhere")
    saved = workspace.folder / "run/recipe.yaml"
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--master-port={reserved_port()}",
        "--nproc-per-node=2",
    ]
    inside_slurm = os.environ | {"SLURM_PROCID": "0", "SLURM_NTASKS": "1"}
    finished = command(
        "train", saved, "run_dir=again", cwd=elsewhere, python=torchrun, env=inside_slurm
    )
    assert finished.returncode == 0, finished.stderr
    assert "2 on cpu (dp 1, tp 1, pp 2, vpp 1)" in finished.stdout
    assert (workspace.folder / "notes.txt").exists()
    assert Recipe.load(elsewhere / "again/recipe.yaml", {"run_dir": saved.parent}) == Recipe.load(
        saved
    )
    for folder in (workspace.folder / "run", elsewhere / "again"):
        losses = [line["loss"] for line in read_metrics(folder)]
        assert losses == pytest.approx(expected.column("loss"), rel=1e-5)


@pytest.mark.slow
def test_a_failure_on_one_rank_is_shown_once_with_status_1(workspace):
    workspace.write("my_hooks.py", HOOKS)
    arguments = ["train", "recipe.yaml", "hooks.bad.type=my_hooks.py:Raises", "--nproc=2"]
    finished = command(*arguments, cwd=workspace.folder)
    assert finished.returncode == 1
    assert (
        finished.stderr.count("hook 'bad' failed in on_step_end on rank 1: OSError: planted") == 1
    )
    assert "by peer" not in finished.stderr
    assert read_status(workspace.folder / "run")["state"] == "failed"


@pytest.mark.slow
def test_a_script_without_a_main_guard_shows_live_progress_on_a_terminal(workspace):
    script = workspace.write(
        "script.py",
        "from megatron_bridge import Recipe, Trainer\n"
        "recipe = Recipe.load('recipe.yaml', ['hooks.console=true', 'run_dir=x[/bold]:smile:'])\n"
        "print('returned', Trainer(recipe).fit().state)\n",
    )
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [sys.executable, script],
        cwd=workspace.folder,
        stdout=theirs,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
    ) as process:
        os.close(theirs)
        screen = b""
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while piece := terminal.read(4096):
                screen += piece
    assert process.returncode == 0
    text = re.sub(r"\x1b\[[\d;?]*\w", "", screen.decode())
    assert re.search(r"step 4/4 ━+ loss \S+  lr \S+  \S+ tokens/s  0:00:00 left", text)
    assert "x[/bold]:smile:" in text
    assert text.count("returned finished") == 1
