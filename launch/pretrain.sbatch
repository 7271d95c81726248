#!/bin/sh
# Usage, with the environment active: sbatch [Slurm's flags] launch/pretrain.sbatch \
#     --recipe base --data.shards SHARDS --out RUN
# To ask for other resources, use --gpus-per-node or --gres, --cpus-per-gpu and --mem. sbatch refuses
# --cpus-per-task beside the lines below, and --gpus-per-task unless it adds up to --gpus-per-node.
#SBATCH --job-name=pretrain
#SBATCH --nodes=4
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-gpu=12
#SBATCH --mem=128G
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes before the time is up, the ranks save and stop, and the job requeues itself.
#SBATCH --signal=USR1@300

exec "${PYTHON:-python3}" -u -m pretrain train --srun "$@"
