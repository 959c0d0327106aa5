#!/bin/bash
# sbatch train.sbatch train.py ARGUMENTS...      in a folder that also holds preemptible.sbatch
# A PyTorch job on nodes with 8 GPUs of 80 GB. Slurm's cgroups give a job only what it asks for.
#SBATCH --nodes=2
#SBATCH --time=4:00:00
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
# 0 is all of the node's. A checkpoint can need room for what the GPUs hold, on top of the job's own memory.
#SBATCH --mem=0
# Seconds before the time limit, for a checkpoint and its upload. Give the partition's GraceTime as many.
#SBATCH --signal=USR1@900
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
exec bash "$SLURM_SUBMIT_DIR/preemptible.sbatch" \
    torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$SLURM_GPUS_ON_NODE" \
    --rdzv-backend=c10d --rdzv-endpoint="$first" --rdzv-id="$SLURM_JOB_ID" "$@"
