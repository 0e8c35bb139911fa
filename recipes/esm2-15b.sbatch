#!/usr/bin/env bash
# sbatch esm2-15b.sbatch RUN_DIR [key=value ...]
# Keep it beside many-nodes.sbatch, which does the work and lists the variables.
#SBATCH --job-name=esm2-15b
#SBATCH --nodes=8
#SBATCH --gpus-per-node=8
#SBATCH --time=4:00:00
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
# SLURM runs a copy of this file, and knows where the original is.
original=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%o)
exec bash "$(dirname "${original%.sbatch*}")/many-nodes.sbatch" \
  "${1:?give the folder of the run}" esm2-15b "${@:2}"
