# shellcheck shell=sh disable=SC2034,SC2154  # the worker's files and its settings share their variables
# Gives each slot its share of the job's cores, memory and nodes, and the variables that describe that share.

sp_thread_variables='OMP_NUM_THREADS MKL_NUM_THREADS OPENBLAS_NUM_THREADS BLIS_NUM_THREADS VECLIB_MAXIMUM_THREADS
    NUMEXPR_NUM_THREADS NUMBA_NUM_THREADS JULIA_NUM_THREADS RAYON_NUM_THREADS POLARS_MAX_THREADS GOMAXPROCS'
# Only the job's own values of these are replaced. HTCondor sets the last line for its slot.
sp_core_count_variables='SLURM_CPUS_ON_NODE SLURM_JOB_CPUS_PER_NODE NCPUS PBS_NUM_PPN PBS_NP NSLOTS LSB_DJOB_NUMPROC
    LSB_MAX_NUM_PROCESSORS
    CUBACORES PYTHON_CPU_COUNT ROOT_MAX_THREADS TF_LOOP_PARALLEL_ITERATIONS TF_NUM_THREADS'

# Call before `env` and `setup`, which may read or replace these variables.
sp_export_task_resources() {
    sp_thread_count=$sp_cores_per_rank
    [ -z "$sp_job_nodes" ] || sp_confine_to_nodes
    if [ -n "$sp_has_fixed_geometry" ]; then
        sp_thread_count=${SLURM_CPUS_PER_TASK:-${OMP_NUM_THREADS:-$sp_thread_count}}
    else
        unset OMP_THREAD_LIMIT # HTCondor's, which would cap an OMP_NUM_THREADS from `env`
        # Some versions of srun do not inherit the job's --cpus-per-task.
        [ -z "${SLURM_JOB_ID-}" ] || export SLURM_CPUS_PER_TASK="$sp_thread_count" SRUN_CPUS_PER_TASK="$sp_thread_count"
        [ -z "${SLURM_TRES_PER_TASK-}" ] || SLURM_TRES_PER_TASK=cpu=$sp_thread_count
        if [ "$sp_rank_count" = 0 ]; then sp_export_slot_share; else sp_configure_mpi_launchers; fi
    fi
    for sp_name in $sp_thread_variables; do export "$sp_name=$sp_thread_count"; done
}

sp_export_slot_share() {
    for sp_name in $sp_core_count_variables; do eval "[ -z \"\${$sp_name-}\" ] || $sp_name=$sp_thread_count"; done
    [ -n "${SLURM_JOB_ID-}" ] && [ "$sp_slot_count" != 1 ] || return 0
    # By default a step holds all the job's cores, memory and GPUs, and so blocks the steps of the other slots.
    export SLURM_EXACT=1
    [ -z "${SLURM_MEM_PER_NODE-}" ] || SLURM_MEM_PER_NODE=$((SLURM_MEM_PER_NODE / sp_slot_count))
    [ "$sp_gpus_per_slot" = 0 ] || [ -z "${SLURM_GPUS_ON_NODE-}" ] ||
        export SLURM_GPUS_ON_NODE="$sp_gpus_per_slot" SLURM_GRES="gpu:$sp_gpus_per_slot"
}

# Makes mpirun and mpiexec start sp_rank_count processes by default, where they cannot ask a scheduler.
sp_configure_mpi_launchers() {
    if [ -z "${SLURM_JOB_ID-}${PBS_NODEFILE-}${PE_HOSTFILE-}${LSB_JOBID-}" ]; then
        echo "localhost slots=$sp_rank_count" >"$sp_temporary_directory/open_mpi_hosts"
        echo "localhost:$sp_rank_count" >"$sp_temporary_directory/hydra_hosts"
        export OMPI_MCA_orte_default_hostfile="$sp_temporary_directory/open_mpi_hosts" \
            PRTE_MCA_prte_default_hostfile="$sp_temporary_directory/open_mpi_hosts" \
            HYDRA_HOST_FILE="$sp_temporary_directory/hydra_hosts"
    elif [ "$sp_thread_count" = 1 ]; then
        return 0
    fi
    # Open MPI would bind a rank's threads to one core, and the ranks of concurrent tasks to the same cores.
    export OMPI_MCA_hwloc_base_binding_policy=none PRTE_MCA_hwloc_default_binding_policy=none
}

# The worker is one step of a larger job. Describes sp_job_nodes, which is comma-separated, as the whole job.
# shellcheck disable=SC2016,SC2046
sp_confine_to_nodes() {
    set -- $(echo "$sp_job_nodes" | tr , ' ')
    sp_process_count=$((sp_rank_count ? sp_rank_count : 1)) sp_node_index=$# sp_counts_by_node=''
    for sp_name; do
        sp_count=$(((sp_process_count + (sp_node_index -= 1)) / $#)) sp_counts_by_node=$sp_counts_by_node,$sp_count
        seq $sp_count | sed "s/.*/$sp_name/"
    done >"$sp_temporary_directory/nodes"
    if [ -z "${SLURM_JOB_ID-}" ]; then
        export PBS_NODEFILE="$sp_temporary_directory/nodes"
        return
    fi
    unset SLURM_DISTRIBUTION SLURM_NTASKS_PER_NODE SLURM_MPI_TYPE SLURM_STDINMODE \
        $(env | sed -n -E 's/^(SLURM_(STEP|CPU_BIND|SRUN_)[A-Z_]*)=.*/\1/p')
    export SLURM_JOB_NODELIST="$sp_job_nodes" SLURM_NODELIST="$sp_job_nodes" SLURM_JOB_NUM_NODES=$# SLURM_NNODES=$# \
        SLURM_NTASKS=$sp_process_count SLURM_NPROCS=$sp_process_count SLURM_TASKS_PER_NODE="${sp_counts_by_node#,}"
    # No variable selects a step's nodes.
    mkdir "$sp_temporary_directory/bin"
    printf '#!/bin/sh\nexec "%s" --nodelist=%s "$@"\n' "$(command -v srun)" "$sp_job_nodes" \
        >"$sp_temporary_directory/bin/srun"
    chmod +x "$sp_temporary_directory/bin/srun"
    PATH=$sp_temporary_directory/bin:$PATH
}

# Sets sp_cpu_list to the CPUs that the slots divide, or to an empty string if they are not to be bound.
# Slots that use at most half of the visible CPUs are not bound, since another job may see the same CPUs.
sp_find_slot_cpus() {
    sp_cpu_list=''
    [ -n "$sp_binds_cpus" ] && [ "$sp_slot_count" != 1 ] || return 0
    sp_cpu_list=$(
        PATH=$sp_worker_path
        sed -n 's/^Cpus_allowed_list:[[:space:]]*//p' /proc/self/status | tr , '\n' |
            while IFS=- read -r sp_first_cpu sp_last_cpu; do seq "$sp_first_cpu" "${sp_last_cpu:-$sp_first_cpu}"; done |
            tr '\n' ,
    )
    sp_cpu_count=$(sp_count_items "$sp_cpu_list") sp_used_cpu_count=$((sp_slot_count * sp_cores_per_rank))
    [ $((sp_used_cpu_count <= sp_cpu_count && sp_cpu_count < 2 * sp_used_cpu_count)) = 1 ] || sp_cpu_list=''
} 2>/dev/null

# Call once in each slot. The rotation keeps the first slots of concurrent runs on different CPUs.
sp_bind_slot_to_cpus() {
    [ -n "$sp_cpu_list" ] || return 0
    sp_slot_cpus=$(sp_print_share "$sp_cpu_list" $(((sp_slot + $$) % sp_slot_count + 1)) "$sp_cores_per_rank")
    PATH=$sp_worker_path command taskset -cp "$sp_slot_cpus" "$sp_own_slot_pid"
} >/dev/null 2>&1

# LIST. Prints the number of items in the comma-separated LIST.
sp_count_items() (
    PATH=$sp_worker_path
    echo "$1" | tr , '\n' | grep -c .
)

# LIST NUMBER SIZE. Prints share NUMBER, counted from 1, of SIZE items of the comma-separated LIST.
sp_print_share() {
    sp_share=$(echo "$1," | PATH=$sp_worker_path cut -d , -f "$((($2 - 1) * $3 + 1))-$(($2 * $3))")
    echo "${sp_share%,}"
}
