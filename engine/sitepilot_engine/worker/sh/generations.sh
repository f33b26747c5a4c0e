# shellcheck shell=sh disable=SC2034,SC2154  # the worker's files and its settings share their variables
# At most one worker uses a job's directory at a time.
#
# A scheduler that loses contact with a node restarts its jobs elsewhere, while the earlier workers may still run. The
# `owner` file names the latest worker: "GENERATION TOKEN SCHEDULER_JOB_ID .". A restarted job writes the next
# generation there, which asks the earlier worker to stop its tasks and record `exited`. The engine replaces running
# attempts when it reads a second `up`, so that record is written only after `exited`, or a timeout of sp_file_grace.
#
# The file is rewritten in place: a worker that polled for a new name would be served a cached negative look-up.

# SCHEDULER_JOB_ID. Fails if the directory belongs to another job of the scheduler, or `owner` cannot be written.
sp_acquire_ownership() {
    sp_owner_generation=0 sp_owner_check_at=0
    if ! (set -C && true >"$sp_job_directory/owner") 2>/dev/null; then
        # An incomplete file is still being written, or its creator has exited without starting anything.
        sp_owner_deadline=$((sp_time + sp_file_grace))
        until sp_read_owner || [ "$sp_time" -ge $sp_owner_deadline ]; do sleep 1 && sp_read_clock; done
        if [ "$sp_owner_generation" != 0 ] && [ "$sp_owner_job_id" != "$1" ]; then
            echo "sitepilot: job $1 exits: it duplicates job $sp_owner_job_id, which owns $sp_job_directory" >&2
            return 1
        fi
    fi
    sp_generation=$((sp_owner_generation + 1))
    sp_owner_line="$sp_generation $sp_start_time.$$ $1 ."
    sp_retry_write sp_write_owner && { [ $sp_generation = 1 ] || sp_wait_for_previous_worker; }
}

# Sets sp_owner, sp_owner_generation and sp_owner_job_id. Fails unless the file holds a complete line.
sp_read_owner() {
    IFS= read -r sp_owner 2>/dev/null <"$sp_job_directory/owner" || return
    case $sp_owner in [1-9]*' '*' '*' .') ;; *) return 1 ;; esac
    sp_owner_generation=${sp_owner%% *} sp_owner_job_id=${sp_owner#* * }
    sp_owner_job_id=${sp_owner_job_id% .}
}

sp_write_owner() {
    printf '%s\n' "$sp_owner_line" 1<>"$sp_job_directory/owner" && sp_read_owner && [ "$sp_owner" = "$sp_owner_line" ]
}

sp_is_superseded() {
    sp_read_owner && [ "$sp_owner" != "$sp_owner_line" ]
}

# Fails if a later generation starts meanwhile.
sp_wait_for_previous_worker() {
    sp_read_clock
    sp_requested_at=$sp_time
    # A quiet worker reads `owner` less often (control_messages.sh).
    sp_last_start_at=$(sp_find_last_record start | cut -d ' ' -f 2)
    [ -z "$sp_is_batch" ] || [ $((sp_time - ${sp_last_start_at:-$sp_time} + sp_file_grace)) -lt "$sp_quiet_after" ] ||
        sp_requested_at=$((sp_time + 3 * sp_quiet_interval))
    until sp_is_superseded; do
        case $(sp_find_last_record 'up|signalled|exited') in
            '' | exited*) return 0 ;;
            signalled*) sp_previous_worker_timeout=$((sp_file_grace + sp_kill_grace)) ;; # it is terminating its tasks
            *) sp_previous_worker_timeout=$sp_file_grace ;;
        esac
        [ $((sp_time - sp_requested_at)) -lt "$sp_previous_worker_timeout" ] || return 0
        sleep 1
        sp_read_clock
    done
    return 1
}

# Stops the tasks and exits if a later generation has started.
sp_check_generation() {
    [ "$sp_time" -ge "$sp_owner_check_at" ] || return 0
    ! sp_is_superseded || sp_handle_signal
    sp_read_clock
    sp_owner_check_at=$((sp_time + sp_file_grace / 10))
}

# Whether a later generation has timed out waiting for this worker and recorded `up`. The engine would attribute
# this worker's `signalled`, `error` or `exited` to that one.
sp_is_replaced() {
    sp_is_superseded && [ "$(sp_find_last_record up)" != "$sp_up_record" ]
}
