# shellcheck shell=sh disable=SC2154  # the session defines sp_shard_size
# The local scheduler. These functions run in the run's root directory and require processes.sh.

# Arguments: JOB_NAME SCRIPT_PATH JOB_DIRECTORY ARRAY_SIZE
sp_submit_local_jobs() {
    # Tasks would inherit the signals that the engine's shell ignores, and an ignored SIGINT from an `&`.
    reset_signals='env --default-signal' index=0
    $reset_signals true 2>/dev/null || reset_signals=
    while [ $index -lt "$4" ]; do
        job_id=$((${3##*/} + index))
        [ -z "${SSH_CONNECTION-}" ] || echo "$(uname -n) $1:$index: jobs/$((job_id / sp_shard_size))/$job_id/journal" >>machines
        # shellcheck disable=SC2086
        (export SITEPILOT_INDEX=$index SITEPILOT_JOB="$1:$index:" && sp_exec_detached $reset_signals sh "$2") </dev/null >>"$3/log" 2>&1
        index=$((index + 1))
    done
}

# The second setsid is a process group leader, so it forks. macOS has no setsid, so perl replaces it there.
sp_exec_detached() {
    command -v setsid >/dev/null && exec setsid setsid "$@"
    exec perl -MPOSIX -e 'exit if fork // die; setsid; exec @ARGV' "$@"
}

# Print the marker of each job that has a process on this host and whose name starts with $1.
# shellcheck disable=SC2020
sp_list_local_jobs() {
    sp_print_process_environments | LC_ALL=C tr '\000 ' '\n\n' | LC_ALL=C grep -a "^SITEPILOT_JOB=$1" | sort -u
}

# A host name may resolve to several machines. A job on another one counts as alive until its journal records an exit.
sp_list_other_host_jobs() {
    [ -n "${SSH_CONNECTION-}" ] && [ -e machines ] || return 0
    grep -v "^$(uname -n) " machines | while read -r host_name marker journal; do
        grep -qsE '^(exited|left) ' "$journal" || echo "SITEPILOT_JOB=$marker$host_name"
    done
}
