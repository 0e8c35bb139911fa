"""The recipes for clusters and their sbatch files, with stand-ins for SLURM's commands."""

import os
import shutil
import subprocess
import tomllib

import pytest
from jobs import ROOT
from packaging.requirements import Requirement

from megatron_bridge import Recipe
from megatron_bridge.config.loading import BUNDLED, bundled_recipes
from megatron_bridge.core.timeline import Timeline

LARGE = [name for name in bundled_recipes() if (BUNDLED / f"{name}.sbatch").exists()]
GENERAL = ["one-node", "many-nodes"]
SRUN = 'if [ "$1" = mkdir ]; then "$@"; else printf "%s\\n" "$@"; fi'


def submit(workspace, name, *arguments, **variables):
    """Its output has srun's arguments, one a line. Some releases of squeue add the job's."""
    original = BUNDLED / f"{name}.sbatch"
    commands = {"squeue": f"echo '{original} a/run'", "scontrol": "echo node1", "srun": SRUN}
    for command, body in commands.items():
        workspace.write(f"bin/{command}", f"#!/bin/sh\n{body}\n").chmod(0o755)
    job = {"JOB_ID": "7", "CPUS_ON_NODE": "8", "JOB_NODELIST": "node1", "JOB_NUM_NODES": "1"}
    variables |= {f"SLURM_{key}": value for key, value in job.items()}
    variables["PATH"] = f"{workspace.folder / 'bin'}:{os.environ['PATH']}"
    copy = shutil.copy(original, workspace.folder / "slurm_script")
    options = {"cwd": workspace.folder, "capture_output": True, "text": True}
    return subprocess.run(["bash", copy, *arguments], env=variables, **options)


@pytest.mark.parametrize("name", LARGE)
def test_a_recipes_file_hands_over_from_slurms_copy_of_it(workspace, name):
    started = submit(workspace, name, "a/run", "seed=1").stdout.split()
    assert started[-6:] == ["-m", "megatron_bridge", "train", name, "seed=1", "run_dir=a/run"]


@pytest.mark.parametrize("name", LARGE)
def test_a_recipe_for_gpus_never_falls_back_on_the_cpu(name):
    assert Recipe.load(name, {"data.train": "corpus.jsonl"}).device == "cuda"


@pytest.mark.parametrize("name", LARGE + GENERAL)
def test_a_job_asks_for_all_of_a_nodes_memory(name):
    lines = (BUNDLED / f"{name}.sbatch").read_text().splitlines()
    first_command = next(n for n, line in enumerate(lines) if not line.startswith("#"))
    assert "#SBATCH --mem=0" in lines[:first_command]  # sbatch reads no further


@pytest.mark.parametrize("name", GENERAL)
def test_a_container_mounts_all_that_must_outlive_it(workspace, tmp_path_factory, name):
    here, away = workspace.folder.resolve(), tmp_path_factory.mktemp("far away").resolve()
    (here / "runs").symlink_to(away)
    container = {"CONTAINER": "image.sqsh", "HOME": str(away / "home")}

    def start(*arguments, **variables):
        words = submit(workspace, name, *arguments, **container, **variables).stdout.splitlines()
        return words, words[words.index("--container-mounts") + 1].split(",")

    words, mounts = start("runs/one", "tiny", CONTAINER_MOUNTS="/data:/data:ro")
    folders = [away / "one", away / "home/.cache", away / "home/.cache/huggingface"]
    assert mounts == [f"{here}:{here}", "/data:/data:ro", *(f"{each}:{each}" for each in folders)]
    assert all(each.is_dir() for each in folders)
    assert f"run_dir={folders[0]}" in words
    inside = words[words.index("env") + 1 :]
    assert inside[:2] == [f"XDG_CACHE_HOME={folders[1]}", f"HF_HOME={folders[2]}"]

    words, mounts = start("runs/one", "tiny", "data.cache_dir=runs/ids", HF_HOME=str(away / "hf"))
    assert {f"{away / each}:{away / each}" for each in ("ids", "hf")} < set(mounts)
    assert [each for each in words if "cache_dir" in each][-1] == f"data.cache_dir={away}/ids"

    refused = submit(workspace, name, "runs/12:30", "tiny", **container)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "without a comma or a colon" in refused.stderr


@pytest.mark.parametrize(
    ("name", "peak"),
    [("esm2-8m", 4e-4), ("esm2-650m", 4e-4), ("esm2-3b", 4e-4), ("esm2-15b", 1.6e-4)],
)
def test_esm2_decays_to_a_tenth_of_its_peak_over_nine_tenths_of_the_run(name, peak):
    recipe = Recipe.load(name)
    timeline = Timeline(recipe.train, recipe.model.seq_length, epoch_size=1)
    assert timeline.lr_schedule_lengths(recipe.scheduler, timeline.end()[0]).decay == 450_000
    assert recipe.scheduler.lr_decay_style == "linear"
    assert (recipe.optimizer.lr, recipe.optimizer.min_lr) == pytest.approx((peak, peak / 10))
    trial = timeline.lr_schedule_lengths(recipe.scheduler, last_step=100)
    assert trial.warmup == recipe.scheduler.lr_warmup_iters  # it ends inside the warm-up


def test_the_torch_of_an_ngc_image_meets_our_requirement():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (versions,) = [each.specifier for each in map(Requirement, listed) if each.name == "torch"]
    for version in ("2.11.0a0+nv26.03", "2.11.0", "2.13.0a0+9186a08b2c.nv26.07"):
        assert version in versions
    assert "2.10.0" not in versions
