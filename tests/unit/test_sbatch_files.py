import os
import shutil
import subprocess

import pytest

from megatron_bridge.config.loading import BUNDLED, bundled_recipes

LARGE = [name for name in bundled_recipes() if (BUNDLED / f"{name}.sbatch").exists()]


@pytest.mark.parametrize("name", LARGE)
def test_a_recipes_file_hands_over_from_slurms_copy_of_it(workspace, name):
    """With stand-ins for SLURM's commands. Some releases of squeue add the job's arguments."""
    original = BUNDLED / f"{name}.sbatch"
    commands = {"squeue": f"echo '{original} a/run'", "scontrol": "echo node1", "srun": 'echo "$@"'}
    for command, body in commands.items():
        workspace.write(f"bin/{command}", f"#!/bin/sh\n{body}\n").chmod(0o755)
    job = {"JOB_ID": "7", "CPUS_ON_NODE": "8", "JOB_NODELIST": "node1", "JOB_NUM_NODES": "1"}
    variables = {f"SLURM_{key}": value for key, value in job.items()}
    variables["PATH"] = f"{workspace.folder / 'bin'}:{os.environ['PATH']}"
    copy = shutil.copy(original, workspace.folder / "slurm_script")
    started = subprocess.check_output(
        ["bash", copy, "a/run", "seed=1"], cwd=workspace.folder, env=variables, text=True
    )
    assert started.endswith(f"-m megatron_bridge train {name} seed=1 run_dir=a/run\n")
