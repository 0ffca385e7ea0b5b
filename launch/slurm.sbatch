#!/usr/bin/env bash
# A dualtrain command as a Slurm job that saves before its time limit, and is requeued until it has finished.
# Options of sbatch take the place of those below. See docs/clusters.md.
#
#   sbatch --gpus-per-node=4 --ntasks-per-node=4 launch/slurm.sbatch train recipe.yaml
#   sbatch --array=1-5 launch/slurm.sbatch train recipe.yaml data.validation.fold=all
#
#SBATCH --job-name=dualtrain
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --mem-per-cpu=4G
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

readonly STOPPED=75
readonly KILLED_BY_USR1=138 # Before training has begun, when there is nothing to save.

case ${1:-} in
    train | sweep) set -- "$@" "--stopped-status=$STOPPED" ;;
    '') echo "Usage: sbatch [OPTIONS] launch/slurm.sbatch COMMAND [ARGUMENT]..., as in: train recipe.yaml" >&2; exit 2 ;;
esac

# From Slurm 22.05, srun no longer takes --cpus-per-task from the job. --wait ends ranks that outlive a failed one.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --wait=180 "${PYTHON:-python3}" -m dualtrain "$@"
status=$?

# Any other command would start from the beginning each time.
if [[ $1 =~ ^(train|sweep|pack)$ && ($status == "$STOPPED" || $status == "$KILLED_BY_USR1") ]]; then
    if [[ ${SLURM_RESTART_COUNT:-0} -lt ${MAX_REQUEUES:-20} ]]; then
        # One task's job id is also that of the whole array.
        job=$SLURM_JOB_ID
        [[ -z ${SLURM_ARRAY_TASK_ID:-} ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
        exec scontrol requeue "$job"
    fi
    echo "Not finished after ${SLURM_RESTART_COUNT:-0} requeues. The same sbatch command goes on from here." >&2
fi
exit "$status"
