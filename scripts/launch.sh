#!/usr/bin/env bash
# Runs a command once for each of this node's ranks, with the variables that torchrun would set.
# When one rank fails the others are stopped, and its exit status is this script's.
#   NGPU (ranks on this node), NNODES, NODE_RANK, MASTER_ADDR, MASTER_PORT
set -uo pipefail

refuse() {
  printf 'rhea: %s\n' "$1" >&2
  exit 2
}

# srun and mpirun start this script several times, and those copies are one job. With one on each node, each starts its
# node's ranks. With more, each is a rank itself. NNODES=1 keeps them apart.
if [[ -n ${OMPI_COMM_WORLD_SIZE:-${MPI_LOCALNRANKS:-}} ]]; then
  tasks=${OMPI_COMM_WORLD_SIZE:-${PMI_SIZE:-1}} task=${OMPI_COMM_WORLD_RANK:-${PMI_RANK:-0}}
  tasks_here=${OMPI_COMM_WORLD_LOCAL_SIZE:-${MPI_LOCALNRANKS:-1}} hosts=${SLURM_JOB_NODELIST:-} slurm_step=0
else
  tasks=${SLURM_STEP_NUM_TASKS:-1} task=${SLURM_PROCID:-0} hosts=${SLURM_STEP_NODELIST:-} slurm_step=${SLURM_STEP_ID:-0}
  tasks_here=$((tasks == ${SLURM_STEP_NUM_NODES:-${SLURM_NNODES:-tasks}} ? 1 : 2))
fi
if [[ -z ${NNODES:-} ]] && ((tasks > 1)); then
  ((tasks_here == 1)) || exec "$@"
  NNODES=$tasks NODE_RANK=$task
  if [[ -n $hosts ]]; then
    MASTER_ADDR=${MASTER_ADDR:-$(sed -E 's/\[([0-9]+)[^]]*\]/\1/g; s/,.*//' <<<"$hosts")} # n[007-015],m2 gives n007.
    MASTER_PORT=${MASTER_PORT:-$((15000 + (${SLURM_JOB_ID:-0} * 31 + slurm_step) % 15000))}
  fi
fi

NGPU=${NGPU:-1} NNODES=${NNODES:-1} NODE_RANK=${NODE_RANK:-0}
[[ $NGPU =~ ^[1-9][0-9]{0,3}$ ]] || refuse "NGPU must be a number of ranks, but is \"$NGPU\""
[[ $NNODES =~ ^[1-9][0-9]{0,5}$ ]] || refuse "NNODES must be a number of nodes, but is \"$NNODES\""
if [[ ! $NODE_RANK =~ ^(0|[1-9][0-9]{0,5})$ ]] || ((NODE_RANK >= NNODES)); then
  refuse "NODE_RANK must be from 0 to $((NNODES - 1)), but is \"$NODE_RANK\""
fi
((NGPU * NNODES > 1)) || exec "$@"

if ((NNODES > 1)); then
  [[ -n ${MASTER_ADDR:-} ]] || refuse "NNODES is $NNODES, so MASTER_ADDR must name node 0"
  MASTER_PORT=${MASTER_PORT:-29500}
fi
while [[ -z ${MASTER_PORT:-} ]]; do
  MASTER_PORT=$((20000 + RANDOM % 10000))
  if grep -qs ":$(printf %04X "$MASTER_PORT") " /proc/net/tcp /proc/net/tcp6; then MASTER_PORT=; fi
done
cores=$(nproc)
export MASTER_ADDR=${MASTER_ADDR:-127.0.0.1} MASTER_PORT WORLD_SIZE=$((NGPU * NNODES)) LOCAL_WORLD_SIZE=$NGPU
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cores > NGPU ? cores / NGPU : 1))}

# Even if this script is killed outright, no rank outlives it.
tether=()
if setpriv --pdeathsig KILL true 2>/dev/null; then tether=(setpriv --pdeathsig KILL); fi

declare -A ranks
for ((local_rank = 0; local_rank < NGPU; local_rank++)); do
  RANK=$((NODE_RANK * NGPU + local_rank)) LOCAL_RANK=$local_rank "${tether[@]}" "$@" &
  ranks[$!]=$((NODE_RANK * NGPU + local_rank))
done

status=0
deadline=
stop_ranks() {
  kill -TERM "${!ranks[@]}" 2>/dev/null
  kill -CONT "${!ranks[@]}" 2>/dev/null
  deadline=${deadline:-$((SECONDS + 30))}
}
# Ranks that stop and save exit with 0, and then so does this script.
status_if_killed=1
trap 'status_if_killed=130; stop_ranks' INT
trap 'status_if_killed=143; stop_ranks' TERM HUP USR1

while ((${#ranks[@]})); do
  sleep 0.1
  for pid in "${!ranks[@]}"; do
    kill -0 "$pid" 2>/dev/null && continue
    wait "$pid"
    result=$?
    if ((result > 128)) && [[ -z $deadline ]]; then
      echo "rhea: rank ${ranks[$pid]} was ended by SIG$(kill -l "$result")" >&2
    fi
    # A rank that was given bad input explains the others' failures.
    if ((result == 2 || (result != 0 && status == 0))); then status=$((result > 128 ? status_if_killed : result)); fi
    unset "ranks[$pid]"
  done
  if ((status != 0 && ${#ranks[@]})) && [[ -z $deadline ]]; then
    sleep 0.5 # Ranks that are failing for the same reason get to say so.
    stop_ranks
  fi
  if ((status != 0)) && [[ -n $deadline ]] && ((SECONDS >= deadline)); then kill -KILL "${!ranks[@]}" 2>/dev/null; fi
done
exit "$status"
