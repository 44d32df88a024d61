#!/bin/bash
# Trains on two nodes. Submit it from a shared folder, in an environment that has streamtrain:
#
#     sbatch examples/slurm.sbatch
#
# The workers' port has no authentication. Read docs/scaling.md first.
# This file has never been run on a Slurm cluster.
#SBATCH --job-name=streamtrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=16
#SBATCH --time=08:00:00
#SBATCH --requeue
# Two minutes before the time is up, the tasks are told to save and stop. Submit again to resume.
#SBATCH --signal=TERM@120

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    streamtrain fit --distribute slurm --episodes-dir demos --run-dir runs/reach --batch-size 64 --resume
