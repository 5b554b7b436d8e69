#!/usr/bin/env bash
# A job that goes on past Slurm's time limit. From the checkout:
#   CONFIG_FILE=my.yaml DUMP_FOLDER=outputs/my sbatch --nodes=4 --time=4:00:00 scripts/train.slurm [OVERRIDE...]
# Five minutes before the limit, Slurm sends SIGUSR1 and the run saves and stops. This script then queues it again.
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

arguments=(--checkpoint.enable "$@" "--job.dump_folder=${DUMP_FOLDER:?must name the folder of the run}")
./run_train.sh --help "${arguments[@]}" >/dev/null    # Builds, and checks the config, once and not on each node.
RHEA_IS_BUILT=1 srun ./run_train.sh "${arguments[@]}" # An error ends the job here, and it is not queued again.
[[ -e $DUMP_FOLDER/finished ]] || scontrol requeue "$SLURM_JOB_ID"
