#!/bin/sh
# Usage, with the environment active: sbatch [Slurm's flags] launch/finetune.sbatch \
#     --recipe ernie-vil-base --init RUN/model --data.shards SHARDS --out VQA ...
# To ask for other resources, use --gpus-per-node or --gres, --cpus-per-gpu and --mem. sbatch refuses
# --cpus-per-task beside the lines below, and --gpus-per-task unless it adds up to --gpus-per-node.
#SBATCH --job-name=finetune
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-gpu=12
#SBATCH --mem=128G
#SBATCH --time=08:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes before the time is up, the ranks save and stop, and the job requeues itself.
#SBATCH --signal=USR1@300

exec "${PYTHON:-python3}" -u -m finetune train --srun "$@"
