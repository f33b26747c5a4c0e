# shellcheck shell=sh disable=SC2034,SC2154  # the worker's files and its settings share their variables
# Detects out-of-memory kills through the `oom_kill` counter of the job's own cgroup. Only builtins are used.
#
# A cgroup that is shared with other jobs or logins is ignored, since their kills would fail this job's attempts.

sp_cgroup_list=/proc/self/cgroup
sp_cgroup_mount=/sys/fs/cgroup

# Sets sp_oom_file to the file that holds the counter, or to an empty string.
sp_find_oom_counter() {
    sp_oom_file=''
    # A worker on the engine's machine can only be inside the engine's job, which other workers share.
    [ -z "$sp_is_on_engine_host" ] && [ -r "$sp_cgroup_list" ] || return 0
    while IFS=: read -r _ sp_controllers sp_cgroup; do
        sp_is_job_cgroup "$sp_cgroup" || continue
        case ,$sp_controllers, in
            # Version 1 counts a kill only in the cgroup of the victim.
            *,memory,*) sp_candidate=$sp_cgroup_mount/memory$sp_cgroup/memory.oom_control ;;
            # Version 2 also counts it in each ancestor, so Slurm's job level covers every `srun` step.
            ,,) sp_candidate=$sp_cgroup_mount${sp_cgroup%%/step_*}/memory.events ;;
            *) continue ;;
        esac
        [ ! -r "$sp_candidate" ] || sp_oom_file=$sp_candidate
    done <"$sp_cgroup_list"
}

# PATH. Succeeds if the scheduler created the cgroup PATH for this job.
sp_is_job_cgroup() {
    case ${SLURM_JOB_ID:+$1/} in */job_"${SLURM_JOB_ID-}"/* | */*slurmstepd.scope/*/step_*) return 0 ;; esac
    case ${PBS_JOBID:+$1/} in */"${PBS_JOBID-}"/*) return 0 ;; esac
    case ${_CONDOR_SLOT:+$1/} in *condor*[/_]"${_CONDOR_SLOT-}"[@./]*) return 0 ;; esac
    return 1
}

# Sets sp_oom_count. It is empty if there is no counter, as before Linux 4.13.
sp_read_oom_count() {
    sp_oom_count=''
    [ -n "$sp_oom_file" ] || return 0
    while read -r sp_oom_key sp_oom_value; do
        [ "$sp_oom_key" != oom_kill ] || sp_oom_count=$sp_oom_value
    done 2>/dev/null <"$sp_oom_file"
    return 0
}

# SLOT. Call before the slot's attempt starts.
sp_save_oom_count() {
    sp_read_oom_count
    eval "sp_oom_baseline_$1=\$sp_oom_count"
}

# SLOT. Succeeds if a process of the job was killed for memory since sp_save_oom_count.
sp_has_new_oom_kill() {
    eval "sp_oom_baseline=\$sp_oom_baseline_$1"
    [ -n "$sp_oom_baseline" ] && sp_read_oom_count && [ "${sp_oom_count:-0}" -gt "$sp_oom_baseline" ]
}
