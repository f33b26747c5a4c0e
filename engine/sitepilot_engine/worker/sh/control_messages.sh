# shellcheck shell=sh disable=SC2034,SC2154  # the worker's files and its settings share their variables
# Applies the control messages that the engine appends to the job's `control` file.

# A batch worker is quiet once it has been unable to start an attempt for sp_quiet_after. It then opens one file in
# each sp_quiet_interval: `control` at least every second time, and otherwise `owner` or the journal, if that is due.
sp_poll_job_files() {
    if ! sp_is_quiet; then
        sp_check_generation
        sp_read_control_messages
    elif [ $((sp_time - sp_polled_at)) -lt "$sp_quiet_interval" ]; then
        return
    elif [ -z "$sp_is_control_next" ] && [ "$sp_time" -ge "$sp_owner_check_at" ]; then
        sp_check_generation
        sp_owner_check_at=$((sp_time + sp_quiet_interval * 3 / 2 + sp_file_grace / 10)) sp_is_control_next=1
    elif [ -z "$sp_is_control_next" ] && [ -n "$sp_is_record_due" ]; then
        sp_write_usage_record
        sp_is_control_next=1
    else
        sp_apply_new_control_messages
        sp_is_control_next=''
    fi
    sp_polled_at=$sp_time
}

sp_is_quiet() {
    [ -n "$sp_is_batch" ] && [ "$sp_busy_slot_count" != 0 ] && [ $((sp_time - sp_active_at)) -ge "$sp_quiet_after" ] &&
        { [ -z "$sp_free_slots" ] || [ -n "$sp_is_draining" ]; }
}

# Reopening a file makes NFS revalidate it, and so show appended lines.
sp_read_control_messages() {
    true <"$sp_job_directory/assignments" || sp_is_draining=1
    sp_apply_new_control_messages
}

sp_apply_new_control_messages() {
    true <"$sp_job_directory/control" || sp_is_draining=1
    while sp_read_line "$sp_partial_control_message" <&6; do
        sp_partial_control_message=
        command eval "$sp_line"
    done
    sp_partial_control_message=$sp_line
    # The engine presumes a worker dead unless it replies, so a reply that was not stored is repeated at the next tick.
    [ -z "$sp_is_ping_pending" ] || ! sp_append_record alive || sp_is_ping_pending=''
}

# MESSAGE_TYPE ARGUMENT . Each line of `control` is a call of this; the full stop shows that the line is complete.
sp_apply_control_message() {
    [ "${3-}" = . ] || return
    case $1 in
        resume) sp_is_paused='' sp_consecutive_failures=0 sp_max_consecutive_failures=$2 ;;
        walltime) sp_walltime_limit=$(($2 * 1000000)) ;;
        kill) eval "sp_slot=\${sp_attempt_slot_$2-}" && [ -n "$sp_slot" ] && sp_mark_for_kill kill ;;
        keep_alive) sp_idle_timeout=$((sp_time - ${sp_idle_since:-$sp_time} + $2 * 1000000)) ;;
        drain) sp_is_draining=1 ;;
        stop) sp_is_draining=1 && sp_for_each_busy_slot sp_mark_for_kill kill ;;
        ping) sp_is_ping_pending=1 ;;
    esac
}
