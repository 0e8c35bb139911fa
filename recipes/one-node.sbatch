#!/usr/bin/env bash
# sbatch --gpus-per-node=8 --time=4:00:00 one-node.sbatch RUN_DIR RECIPE [key=value ...]
#   NPROC         ranks on a node (default: its GPUs, or 1)
#   MAX_RESTARTS  after a failure, within one job (default: 3)
#   CONTAINER     an image to run in, through Pyxis. The working folder, RUN_DIR and the caches
#                 are mounted, and so is CONTAINER_MOUNTS, as in /data:/data,/models:/models:ro
#SBATCH --job-name=megatron-hooks
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail
run_dir=${1:?give the folder of the run, then a recipe}
shift

options=(--cpus-per-task "$SLURM_CPUS_ON_NODE")
if [ -n "${CONTAINER:-}" ]; then
  # What is written outside a mount ends with the container. A link may lead out of one.
  run_dir=$(realpath -m "$run_dir")
  cache=$(realpath -m "${XDG_CACHE_HOME:-$HOME/.cache}")
  hf_home=$(realpath -m "${HF_HOME:-$cache/huggingface}")
  folders=("$run_dir" "$cache" "$hf_home" ${HF_HUB_CACHE:+"$HF_HUB_CACHE"})
  folders+=(${HF_DATASETS_CACHE:+"$HF_DATASETS_CACHE"})
  for argument in "$@"; do
    folder=${argument#data.cache_dir=}
    if [[ $folder != "$argument" && $folder != null && $folder != *'${'* ]]; then
      folders+=("$(realpath -m "${folder/#\~/$HOME}")")
      set -- "$@" "data.cache_dir=${folders[-1]}"
    fi
  done
  mounts=$PWD:$PWD${CONTAINER_MOUNTS:+,$CONTAINER_MOUNTS}
  for folder in "${folders[@]}"; do
    if [[ $folder == *[,:]* ]]; then
      echo "error: Pyxis cannot mount $folder. Choose a folder without a comma or a colon." >&2
      exit 2
    fi
    mounts+=,$folder:$folder
  done
  srun mkdir -p "${folders[@]}" || exit
  options+=(--container-image "$CONTAINER" --container-workdir "$PWD" --container-mounts "$mounts")
  # The image has a home and variables of its own, which would win over exported ones.
  options+=(env "XDG_CACHE_HOME=$cache" "HF_HOME=$hf_home")
fi
status_stamp() { stat --format=%y "$run_dir/status.json" 2>/dev/null; }
newest_checkpoint() { printf '%s\n' "$run_dir"/checkpoints/step_*[0-9] | tail -n 1; }
state_is() { grep -Eq "\"state\": \"($1)\"" "$run_dir/status.json"; }
stamp_before=$(status_stamp) checkpoint_before=$(newest_checkpoint)

srun "${options[@]}" megatron-hooks train "$@" "run_dir=$run_dir" \
  --nproc "${NPROC:-${SLURM_GPUS_ON_NODE:-1}}" --max-restarts "${MAX_RESTARTS:-3}"
code=$?

# An exit status cannot tell a finished run from an interrupted one, so ask the run. A status that
# an earlier job left does not count, or a job that cannot start would be requeued for ever.
if [ "$(status_stamp)" != "$stamp_before" ] && state_is interrupted; then
  exec scontrol requeue "$SLURM_JOB_ID"
fi
# The warning may have struck during a restart. A job that got somewhere in its time goes on too.
if [ "$(newest_checkpoint)" != "$checkpoint_before" ] && state_is 'running|failed' &&
  squeue --noheader --jobs="$SLURM_JOB_ID" --format=%L | grep -qx '[0-5]:[0-9][0-9]'; then
  exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
