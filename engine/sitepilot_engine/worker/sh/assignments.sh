# shellcheck shell=sh disable=SC2034,SC2154  # the worker's files and its settings share their variables
# Reads assignments, claims their attempts, starts them in slots and records their ends.
#
# Slot N has sp_slot_pid_N and, while it is busy, sp_slot_attempt_N, sp_slot_started_at_N, sp_slot_deadline_N (0 for
# none), sp_slot_idle_timeout_N and sp_slot_kill_cause_N. sp_attempt_slot_ID is the slot of the running attempt ID.

sp_read_assignments() {
    while [ "${sp_free_slots:+free}$sp_is_draining$sp_is_paused" = free ]; do
        sp_read_line "$sp_partial_assignment" <&5 || { sp_partial_assignment=$sp_line && break; }
        sp_partial_assignment=
        command eval "$sp_line"
    done
    [ -z "$sp_deferred_record" ] || sp_write_when_possible sp_write_records "$sp_deferred_record"
}

# PARTIAL_LINE. Sets sp_line to it and the rest of the line on stdin. Fails if the line is still incomplete.
sp_read_line() {
    IFS= read -r sp_line && sp_line=$1$sp_line && return
    sp_line=$1$sp_line
    return 1
}

# ATTEMPT_ID WALLTIME MIN_REMAINING_WALLTIME IDLE_TIMEOUT VARIABLES VARIABLES_LENGTH. Each assignment is a call of this.
# The length detects a line that is truncated, or that NFS showed with a hole: a partial command must never run.
sp_claim_attempt() {
    [ "$#:${6-}" = "6:${#5}" ] || return
    sp_claim_path=$sp_root/attempts/$(($1 / sp_shard_size))/$1.claim sp_has_created_claim='' \
        sp_claim_text="# $sp_claim_owner$sp_newline$5${sp_newline}sp_claimed_attempt_id=$1$sp_newline"
    [ "$sp_walltime_limit" = 0 ] || sp_check_remaining_walltime "$3" || return
    [ "$sp_time" -lt "$sp_owner_check_at" ] || sp_check_generation
    if sp_create_claim 2>/dev/null; then sp_start_attempt "$1" "$2" "$4"; else sp_handle_claim_failure; fi
}

# MIN_REMAINING_WALLTIME. Fails if the job has less, and then drains it, unless the attempt has been revoked.
sp_check_remaining_walltime() {
    [ $((sp_started_attempt_count >= sp_slot_count && sp_time + $1 > sp_start_time + sp_walltime_limit)) = 1 ] ||
        return 0
    [ -e "$sp_claim_path" ] || sp_is_draining=1
    return 1
}

# With noclobber this is an exclusive create: of this worker, its restarts and the engine, only one can win.
sp_create_claim() {
    { sp_has_created_claim=1 && printf %s "$sp_claim_text"; } >"$sp_claim_path" && sp_verify_claim
}

# Reads the claim back, since NFS reports a full quota only at close(), which sh ignores.
sp_verify_claim() {
    sp_read_remainder <"$sp_claim_path" && [ "$sp_stored_text" = "$sp_claim_text" ]
}

sp_handle_claim_failure() {
    [ -n "$sp_has_created_claim" ] || ! true 2>/dev/null <"$sp_claim_path" || return 0 # another claim exists
    # An empty claim tells the engine that the attempt never started.
    [ -z "$sp_has_created_claim" ] || true 2>/dev/null >|"$sp_claim_path"
    sp_error_message="cannot write $sp_claim_path: the disk or quota may be full" sp_is_draining=1
}

# ATTEMPT_ID WALLTIME IDLE_TIMEOUT
sp_start_attempt() {
    sp_read_clock
    sp_append_record start "$1" || sp_write_when_possible sp_append_record start "$1"
    sp_slot=${sp_free_slots%% *} sp_free_slots=${sp_free_slots#* } sp_active_at=$sp_time
    [ -z "$sp_oom_file" ] || sp_save_oom_count "$sp_slot"
    echo "$1" 1<>"$sp_temporary_directory/$sp_slot"
    eval "sp_slot_attempt_$sp_slot=$1 sp_slot_started_at_$sp_slot=$sp_time sp_slot_deadline_$sp_slot=0 \
        sp_slot_idle_timeout_$sp_slot=$3 sp_attempt_slot_$1=$sp_slot sp_busy_slot_count=$((sp_busy_slot_count + 1))"
    [ "$2" = 0 ] || sp_set_deadline $((sp_time + $2 + sp_clock_resolution))
    [ $((sp_started_attempt_count += 1)) -lt "$sp_slot_count" ] || [ -n "$sp_is_shared" ] || sp_is_draining=1
    # Slots are spawned on demand, with one spare.
    [ "$sp_requested_slot_count" = "$sp_slot_count" ] || [ -n "$sp_free_slots" ] ||
        echo $((sp_requested_slot_count += 1)) >&4
}

# SLOT PID
sp_handle_slot_started() {
    eval "sp_slot_pid_$1=$2 sp_slot_attempt_$1='' sp_slot_kill_cause_$1=''"
    sp_free_slots="$1 $sp_free_slots" sp_idle_since=$sp_time
}

# SLOT EXIT_STATUS CAUSE [CPU_TICKS]. The end of an attempt that is being killed is recorded by sp_handle_slot_killed.
sp_handle_attempt_exit() {
    eval "[ -z \"\$sp_slot_kill_cause_$1\" ]" || return
    [ -z "$sp_oom_file" ] || [ "$3" != - ] || ! sp_has_new_oom_kill "$1" || set -- "$1" "$2" memory "${4-}"
    sp_record_attempt_end "$@"
    sp_free_slots="$1 $sp_free_slots"
}

# SLOT EXIT_STATUS CAUSE [CPU_TICKS]. sp_read_assignments stores the record, in one write with the next `start`.
sp_record_attempt_end() {
    eval "sp_attempt_id=\$sp_slot_attempt_$1 sp_attempt_started_at=\$sp_slot_started_at_$1 sp_slot_attempt_$1="
    unset "sp_attempt_slot_$sp_attempt_id"
    sp_final_usage=${4-}: sp_stderr_tail='' sp_idle_since=$sp_time
    [ "$2" = 0 ] || IFS= read -r sp_stderr_tail <"$sp_temporary_directory/$1.tail"
    [ $((sp_time - sp_attempt_started_at)) -lt "$sp_first_sample_age" ] || sp_take_final_usage "${4-}"
    sp_deferred_record="end $sp_time $sp_attempt_id:$sp_final_usage $2 $3 $sp_stderr_tail .$sp_newline" \
        sp_busy_slot_count=$((sp_busy_slot_count - 1))
    case $2$3 in 0-) sp_consecutive_failures=0 ;; *kill) ;; *) sp_count_failure ;; esac
}

# Call once the processes of sp_attempt_id have exited. The engine ignores the record if it has ended the attempt.
sp_record_lost_attempt() {
    sp_append_record end "$sp_attempt_id 143 lost "
}

# A faulty node fails every attempt quickly. The worker pauses, so that the engine can evaluate the node before the
# whole backlog has failed.
sp_count_failure() {
    [ "$sp_max_consecutive_failures" = 1 ] || [ $((sp_time - sp_attempt_started_at)) -le 10000000 ] || return
    [ $((sp_consecutive_failures += 1)) -lt "$sp_max_consecutive_failures" ] || sp_pause_assignments
}

sp_pause_assignments() {
    [ -n "$sp_is_paused" ] || sp_write_when_possible sp_append_record paused
    sp_is_paused=1
}
