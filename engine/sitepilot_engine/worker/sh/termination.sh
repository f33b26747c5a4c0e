# shellcheck shell=sh disable=SC2034,SC2154  # the worker's files and its settings share their variables
# Kills attempts: on a control message, at their walltime, or because their slot has died.
#
# The slot is killed with its attempt, and respawned. The end is recorded only after every process has exited.

sp_is_in_scheduler_grace=''
sp_slot_check_interval=3000000
sp_suspension_threshold=10000000

# COMMAND... Runs it for each busy slot, with sp_slot and sp_attempt_id set.
sp_for_each_busy_slot() {
    sp_slot=0
    while [ $((sp_slot += 1)) -le "$sp_requested_slot_count" ]; do
        eval "sp_attempt_id=\${sp_slot_attempt_$sp_slot-}"
        [ -z "$sp_attempt_id" ] || "$@"
    done
}

sp_check_slots() {
    sp_slot_check_at=$((sp_time + sp_slot_check_interval))
    sp_for_each_busy_slot sp_check_slot
    [ "$sp_busy_slot_count" = 0 ] || echo >&4 # wakes the setup shell, since dash reaps a dead slot only then
}

# Ticks are at most a second apart. A gap above sp_suspension_threshold is a suspension, which no walltime counts.
sp_exclude_suspended_time() {
    sp_tick_gap=$((sp_time - sp_last_tick_at)) sp_last_tick_at=$sp_time
    [ $sp_tick_gap -gt "$sp_suspension_threshold" ] || return
    sp_start_time=$((sp_start_time + sp_tick_gap))
    sp_for_each_busy_slot sp_extend_deadline
}

# An attempt that started during the gap is extended only by its age.
sp_extend_deadline() {
    eval "sp_deadline=\$sp_slot_deadline_$sp_slot"
    eval "sp_attempt_age=\$((sp_time - sp_slot_started_at_$sp_slot))"
    sp_extension=$((sp_attempt_age < sp_tick_gap ? sp_attempt_age : sp_tick_gap))
    eval "sp_slot_deadline_$sp_slot=$((sp_deadline ? sp_deadline + sp_extension : 0))"
}

# TIME. The attempt in sp_slot is killed then.
sp_set_deadline() {
    eval "sp_slot_deadline_$sp_slot=$1"
    sp_schedule_slot_check "$1"
}

# TIME. The next sp_check_slots runs no later than TIME.
sp_schedule_slot_check() {
    sp_slot_check_at=$(($1 < sp_slot_check_at ? $1 : sp_slot_check_at))
}

sp_check_slot() {
    eval "sp_pid=\$sp_slot_pid_$sp_slot sp_deadline=\$sp_slot_deadline_$sp_slot"
    if ! kill -0 "$sp_pid" 2>/dev/null; then
        sp_mark_for_kill lost
    elif [ "$sp_deadline" -gt "$sp_time" ]; then
        sp_schedule_slot_check "$sp_deadline"
    elif [ "$sp_deadline" != 0 ]; then
        sp_mark_for_kill walltime
    fi
}

# CAUSE. The attempt in sp_slot is killed at the end of this tick.
sp_mark_for_kill() {
    eval "sp_kill_cause=\$sp_slot_kill_cause_$sp_slot"
    [ -n "$sp_kill_cause" ] || eval "sp_slot_kill_cause_$sp_slot=$1 sp_slots_to_kill=\"\$sp_slots_to_kill $sp_slot\""
}

# The killer runs in the background, so that a task that is slow to exit does not block the worker.
sp_start_killer() {
    # shellcheck disable=SC2086
    sp_kill_slots $sp_slots_to_kill </dev/null >/dev/null 2>&1 &
    sp_slots_to_kill=
}

# SLOT...
# shellcheck disable=SC2086  # the lists are split on purpose
sp_kill_slots() {
    exec 3>"$sp_temporary_directory/events" 8>&-
    set +C
    sp_root_pids='' sp_markers=''
    for sp_slot; do
        eval "sp_attempt_id=\$sp_slot_attempt_$sp_slot sp_pid=\$sp_slot_pid_$sp_slot"
        eval "sp_kill_cause=\$sp_slot_kill_cause_$sp_slot"
        if [ "$sp_kill_cause" = lost ]; then
            sp_pid=$(sp_print_task_pid)
        else
            kill -s STOP "$sp_pid" # or it could start its task just after the search
        fi
        sp_root_pids="$sp_root_pids $sp_pid" sp_markers="$sp_markers SITEPILOT_ATTEMPT=$SITEPILOT_JOB$sp_attempt_id:"
        [ -z "$sp_process_tag" ] || sp_markers="$sp_markers $((sp_process_tag * 100000 + sp_slot))"
    done
    sp_terminate_processes $$ "$sp_root_pids" $sp_markers
    for sp_slot; do
        eval "sp_attempt_id=\$sp_slot_attempt_$sp_slot"
        [ ! -L "$sp_temporary_directory/$sp_slot.scratch" ] ||
            sp_save_scratch "$sp_temporary_directory/$sp_slot.scratch" checkpoint
        sp_save_stderr_tail "$sp_root/attempts/$((sp_attempt_id / sp_shard_size))/$sp_attempt_id.err"
        sp_save_task_group ''
        echo "killed $sp_slot" >&3
    done
}

sp_handle_slot_killed() {
    eval "sp_kill_cause=\$sp_slot_kill_cause_$1"
    sp_record_attempt_end "$1" 143 "$sp_kill_cause"
    [ -n "$sp_is_draining" ] || echo "$1" >&4
}

# PID. Records the process group of the slot's task where there is no /proc: macOS hides most processes' markers.
sp_save_task_group() {
    [ -n "$sp_process_tag" ] || echo "$1" >"$sp_temporary_directory/$sp_slot.group"
}

# EXCLUDED_PID. Terminates every other process of this job, and removes the job's temporary directories.
sp_kill_job_processes() {
    sp_group_ids=''
    [ -n "$sp_process_tag" ] || sp_group_ids=$(cat "${sp_temporary_directory:-/dev/null}"/*.group 2>/dev/null)
    sp_terminate_processes "$1" "$sp_group_ids" "SITEPILOT_JOB=$SITEPILOT_JOB" ${sp_process_tag:+"$sp_process_tag"} \
        2>/dev/null
    [ -n "$sp_temporary_directory" ] || return 0
    [ -z "${sp_root-}" ] || sp_save_interrupted_scratch # the watchdog has no sp_root
    sp_remove_tmpdir_root
    sp_remove_tree "$sp_temporary_directory"
}

# EXCLUDED_PID ROOT_PIDS MARKER... Sends TERM, and KILL after sp_kill_grace. Returns when a search finds no process.
# shellcheck disable=SC2046,SC2086
sp_terminate_processes() {
    sp_excluded_pid=$1 sp_tree_pids=$2 sp_kill_at=''
    shift 2
    while sp_find_process_tree "$sp_excluded_pid" $sp_tree_pids $(sp_find_pids_by_marker "$@"); do
        sp_read_clock
        if [ -z "$sp_kill_at" ]; then
            sp_kill_at=$((sp_time + sp_kill_grace))
            kill -s TERM $sp_tree_pids
            kill -s CONT $sp_tree_pids
        elif [ "$sp_time" -lt $sp_kill_at ]; then
            if [ $((sp_time - sp_kill_at + sp_kill_grace)) -lt 5000000 ]; then sleep 0.1; else sleep 1; fi
            # A restart of the job, which soon presumes this worker dead, ends the scheduler's grace period.
            [ -z "$sp_is_in_scheduler_grace" ] || ! sp_is_superseded || sp_kill_at=$sp_time
        else
            kill -s KILL $sp_tree_pids
            [ "$sp_time" -lt $((sp_kill_at + 5000000)) ] || sleep 1
        fi
    done
}
