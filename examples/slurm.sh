#!/usr/bin/env bash
# Two nodes of 8 GPUs. On each, 6 GPUs train and 2 sample. output_dir must be on a disk that both nodes mount.
#
#     sbatch examples/slurm.sh configs/gsm8k.toml
#
# Ten minutes before the time limit, SIGTERM makes the trainer save. Submit the same line again to resume.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=3
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=16
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@600
#SBATCH --requeue
set -euo pipefail

export HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export WORKERS=$((2 * SLURM_NNODES))

# Task 0 of each node is torchrun, as processes.py wraps it, and tasks 1 and 2 are samplers.
# A task that fails ends the job. A sampler that SIGTERM ends counts as a success, so that the ranks can finish saving.
srun --kill-on-bad-exit bash -c '
  if [ "$SLURM_LOCALID" = 0 ]; then
    CUDA_VISIBLE_DEVICES=0,1,2,3,4,5 exec python processes.py --nnodes "$SLURM_NNODES" --node-rank "$SLURM_NODEID" \
      --master-addr "$HEAD" --nproc-per-node 6 -- train.py "$@"
  fi
  trap "exit 0" TERM
  CUDA_VISIBLE_DEVICES=$((5 + SLURM_LOCALID)) python infer.py "$@" --worker $((2 * SLURM_NODEID + SLURM_LOCALID - 1))
' task "$@" --train.shard true --infer.workers "$WORKERS"
