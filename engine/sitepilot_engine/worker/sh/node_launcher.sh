# shellcheck shell=sh disable=SC2154  # protocol.py defines sp_shard_size
# Starts workers on the nodes of a Slurm or PBS job. It is the start of job.sh, which each node runs again as
# `job.sh INDEX NODES`.

# ROOT FIRST_JOB_ID WORKER_COUNT. Exits when every worker has. The allocation adapter sets both SITEPILOT variables.
sp_launch_workers() {
    cd "$1" || { echo "sitepilot: $(uname -n) cannot see the work directory" >&2 && exit 1; }
    sp_script=$1/jobs/$(($2 / sp_shard_size))/$2/job.sh sp_index=${SITEPILOT_INDEX:-0} sp_child_pids=''
    for sp_nodes in ${SITEPILOT_NODES:-$(sp_list_job_nodes | head -n "$3")}; do
        sp_supervise_worker $(($2 + sp_index)) &
        sp_child_pids="$sp_child_pids $!" sp_index=$((sp_index + 1))
    done
    sp_wait_for_children
    exit 0
}

sp_list_job_nodes() {
    [ -z "${SLURM_JOB_ID-}" ] || { scontrol show hostnames "$SLURM_JOB_NODELIST"; return; }
    cut -d . -f 1 "$PBS_NODEFILE" | uniq
}

# JOB_ID. The scheduler does not report the end of one worker, so the journal does, unless the whole job is ending.
sp_supervise_worker() {
    sp_job_directory=$PWD/jobs/$(($1 / sp_shard_size))/$1
    sp_exec_on_node "${sp_nodes%%,*}" /bin/sh "$sp_script" "$sp_index" "$sp_nodes" </dev/null &
    sp_child_pids=$!
    sp_wait_for_children
    [ -n "$sp_is_signalled" ] ||
        printf '\nreleased %s000000 %s .\n' "$(date +%s)" "${sp_nodes%%,*}" >>"$sp_job_directory/journal"
}

# shellcheck disable=SC2086
sp_wait_for_children() {
    sp_is_signalled=''
    trap 'sp_is_signalled=1' TERM HUP
    trap 'kill -s USR1 $sp_child_pids' USR1
    trap 'kill -s USR2 $sp_child_pids' USR2
    until wait; do :; done
}

# NODE COMMAND...
# shellcheck disable=SC2016
sp_exec_on_node() {
    sp_node=$1
    shift
    unset SITEPILOT_NODES
    if [ -n "${SLURM_JOB_ID-}" ]; then
        unset SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_NTASKS_PER_NODE SLURM_CPU_BIND
        # An overlapping step leaves the node's resources to the steps of its tasks.
        exec srun --overlap --whole --nodes=1 --ntasks=1 --nodelist="$sp_node" --cpu-bind=none --mpi=none \
            --export=ALL "$@"
    fi
    # pbsdsh passes on no variable. PBS sends each signal to every node itself.
    (
        unset PBS_NODENUM PBS_TASKNUM PBS_VNODENUM PBS_MOMPORT PBS_JOBCOOKIE HOSTNAME PWD
        umask 077
        { export -p && echo 'rm -f "$0"; exec "$@"'; } >"$sp_job_directory/environment"
    )
    sp_line_number=$(cut -d . -f 1 "$PBS_NODEFILE" | grep -nxF "$sp_node" | head -n 1 | cut -d : -f 1)
    trap '' USR1 USR2
    PATH=$PATH:${PBS_O_PATH:-/opt/pbs/bin} # a job's own PATH may lack PBS
    exec pbsdsh -n $((sp_line_number - 1)) /bin/sh "$sp_job_directory/environment" "$@"
}
