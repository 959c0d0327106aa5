#!/bin/bash
# sbatch --nodes=N --time=T [--gpus-per-node=G --cpus-per-task=C --mem=M] preemptible.sbatch COMMAND...
# Saves the job when it is preempted or nears its time limit, and goes on from there when it is started again.
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
# Seconds before the time limit. The checkpoint and its upload must fit in them, and --time must be longer.
#SBATCH --signal=USR1@600

# This shell gets TERM only when Slurm itself ends or requeues the job, as for scancel.
ended=
trap 'ended=yes' TERM

# From 22.05 on, srun gives a task one CPU unless it is told again. In a container, PATH is the image's.
srun ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} \
    "$(command -v ranksnap || echo ranksnap)" run --restore --checkpoint-on TERM,USR1 -- "$@"
code=$?

# From 24.05 on, Slurm requeues a job that ends in its grace time. Asked as well, it would run it again at its real end.
slurm_requeues() {
    [ "$(scontrol --version | grep -oE '[0-9]+' | head -n 1)" -ge 24 ] &&
        scontrol show job "$SLURM_JOB_ID" | grep -q ' PreemptTime=[0-9]'
}

if [ $code -eq 75 ] && [ -z "$ended" ] && ! slurm_requeues; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $code
