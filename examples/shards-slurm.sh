#!/usr/bin/env bash
# The ops suite in four shards, each on a GPU of its own. docs/long-runs.md explains it.
#SBATCH --job-name=greenproof
#SBATCH --array=1-4
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue

exec greenproof run --device cuda --suite ops --profile full --resume \
  --shard "$SLURM_ARRAY_TASK_ID/4" --out "run-$SLURM_ARRAY_JOB_ID/shard-$SLURM_ARRAY_TASK_ID"
