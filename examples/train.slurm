#!/usr/bin/env bash
# Pre-training on four machines: sbatch examples/train.slurm DATASET...
# Submit it again, or let Slurm requeue it, to resume. It has not yet run on a cluster.
#SBATCH --job-name=deft
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --requeue
set -euo pipefail

export DEFT_CACHE="${TMPDIR:-/tmp}/deft-$USER" # on each machine's own disk; the run's folder must be shared
leader=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

srun .venv/bin/torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 8 \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$leader:29500" \
  -m deft train --recipe pretrain --model rldx-2b --data "$@" --out runs/pretrain
