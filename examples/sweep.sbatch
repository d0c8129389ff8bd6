#!/bin/bash
# Trains a sweep as a Slurm job array, with one run for each task. Activate the environment that has pe-jax, and then:
#
#   pe-jax train sweep.yaml run_dir=/shared/runs/sweep --list      # which prints the indices for --array
#   sbatch --array=0-5 examples/sweep.sbatch sweep.yaml run_dir=/shared/runs/sweep
#   pe-jax status /shared/runs/sweep
#
# Each run gets one GPU. Options before the script's name replace those below: `--gpus-per-node=8 --mem=0` gives each
# run a node of eight GPUs, and `--array=0-5%2` trains two runs at a time.
#
# Five minutes before the time limit, a task saves its run and puts itself back in the queue. It resumes when it
# starts again, as it does after pre-emption. A task that fails, or that you cancel, is not requeued.
#SBATCH --job-name=pe-jax
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

MOST_RESTARTS=${MOST_RESTARTS:-50}  # or else a limit that is too short for one step would requeue it for ever
SECONDS_TO_SAVE=${SECONDS_TO_SAVE:-240}  # which must end before the time limit does

index=${SLURM_ARRAY_TASK_ID:?submit this script with --array, as pe-jax train --list prints it}
task=${SLURM_ARRAY_JOB_ID}_$index  # in the last task, SLURM_JOB_ID would name the whole array
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}  # some versions of srun do not inherit it

requeue() {
    if ((${SLURM_RESTART_COUNT:-0} < MOST_RESTARTS)); then
        scontrol requeue "$task"
    else
        echo "Task $task has been restarted $MOST_RESTARTS times, and is not requeued again." >&2
    fi
}

at_time_limit() {
    # Slurm passes the signal on. If srun got it, srun would kill the trainers before they had saved.
    scancel --signal=TERM "$task"
    timeout "$SECONDS_TO_SAVE" tail --pid="$trainer" --follow /dev/null
    # A run that has just finished is requeued too, and then ends at once.
    requeue
    exit 143
}

# Bash runs a trap only between commands, or during `wait`.
trap at_time_limit USR1
srun pe-jax train "$@" --index "$index" &
trainer=$!
wait "$trainer"
