# shellcheck shell=sh disable=SC2034,SC2154  # the worker's files and its settings share their variables
# The worker: every job on every scheduler runs this in the run's root, as
# `worker.sh SETTINGS INDEX NODE JOB_ID MARKER [NODES]`. `ps` shows MARKER. NODES are its share of a larger job.
#
#   worker            claims attempts (assignments.sh), applies control_messages.sh and writes the journal (journal.sh)
#   |- timer          sends a `tick` event every sp_tick_seconds
#   |- watchdog       detached; kills the tasks if the worker receives SIGKILL (watchdog.sh)
#   |- killer         one for each batch of slots to kill (termination.sh)
#   |- sampler        one for each measurement of the attempts that last (usage.sh)
#   `- setup shell    runs `setup` once, and then spawns slots (setup.sh)
#      `- slot        runs one attempt at a time (slot.sh)
#         `- task     the only fork that an attempt costs
#
# They send events to the worker as lines on one pipe, so it blocks in one `read`. Tasks and `setup` run in forks of
# this shell, so every name starts with `sp_`. Times are in microseconds, unless a name says otherwise.
#
# Descriptors: 3 events, 4 spawn requests, 5 assignments, 6 control messages, 7 tick acknowledgements, 8 watchdog,
# 9 journal.

sp_initialize_worker() {
    sp_root=$PWD sp_worker_path=$PATH sp_node=${3:-$(uname -n)} sp_job_nodes=${6-}
    sp_temporary_directory='' sp_requested_slot_count=0 sp_has_settings=''
    # shellcheck source=/dev/null
    . "./$1" || exit
    [ -n "$sp_has_settings" ] || { echo "sitepilot: $1 is truncated" >&2 && exit 1; }
    sp_job_id=$((sp_first_job_id + $2))
    sp_job_directory=$sp_root/jobs/$((sp_job_id / sp_shard_size))/$sp_job_id
    sp_select_clock
    sp_create_process_tag "$sp_time"
    sp_start_time=$sp_time
    sp_acquire_ownership "${4-}" && sp_open_journal || exit
    sp_claim_owner="job $sp_job_id ${4-} on $sp_node, generation $sp_generation, since $sp_start_time"
    sp_read_clock
    sp_up_record="up $sp_time $sp_node ."
    sp_trap_signals
    sp_retry_write sp_append_record up "$sp_node" || exit
    [ -z "$sp_is_batch" ] || [ -n "$sp_uses_file_transfer" ] || sp_announce_start
}

# The engine does not poll the journal of a queued job. It lists `started`, and falls back on the status query.
sp_announce_start() {
    true 2>/dev/null >"$sp_root/started/$sp_job_id"
    [ -n "$sp_job_nodes$sp_fills_node" ] || [ "${SLURM_CPUS_ON_NODE:-0}" -le $((sp_slot_count * sp_cores_per_rank)) ] ||
        sp_append_record allocated "$SLURM_CPUS_ON_NODE"
}

sp_start_child_processes() {
    sp_temporary_directory=$(mktemp -d "${TMPDIR:-/tmp}/sitepilot.XXXXXX" 2>/dev/null ||
        mktemp -d "$sp_job_directory/pipes.XXXXXX")
    case $sp_temporary_directory in [!/]*) sp_temporary_directory=$PWD/$sp_temporary_directory ;; esac
    # shellcheck disable=SC2046
    (cd "${sp_temporary_directory:?}" && mkfifo events spawn_requests sleep_pipe tick_acks $(seq "$sp_slot_count")) ||
        sp_exit_with_error "cannot create a temporary directory"
    sp_run_setup_shell </dev/null 9<&- &
    sp_setup_pid=$!
    export LC_ALL=C
    exec 3<>"$sp_temporary_directory/events" 4<>"$sp_temporary_directory/spawn_requests"
    exec 5<"$sp_job_directory/assignments" 6<"$sp_job_directory/control" 7<>"$sp_temporary_directory/tick_acks"
    [ -z "${BASH_VERSION-}" ] || set -m
    sp_run_timer </dev/null &
    set +m
    sp_start_watchdog || sp_exit_with_error "cannot start the watchdog"
    set -C
}

sp_run_event_loop() {
    sp_requested_slot_count=1 sp_free_slots='' sp_busy_slot_count=0 sp_started_attempt_count=0 sp_consecutive_failures=0
    sp_slot_check_at=0 sp_idle_since='' sp_last_tick_at=$sp_time
    sp_is_draining='' sp_is_paused='' sp_error_message='' sp_partial_assignment=''
    sp_partial_control_message='' sp_slots_to_kill='' sp_is_ping_pending='' sp_active_at=$sp_time sp_polled_at=0
    sp_is_control_next=''
    sp_find_oom_counter
    sp_initialize_sampling
    echo 1 >&4
    sp_read_control_messages
    ! grep -qsxF -e "$sp_node" "$sp_root/avoid" || sp_pause_assignments
    while sp_read_assignments; [ $sp_busy_slot_count != 0 ] || sp_is_within_idle_timeout; do
        read -r sp_event sp_slot sp_event_value sp_event_details <&3 || sp_event="" # a signal interrupted it
        sp_read_clock
        # shellcheck disable=SC2086  # the details are several arguments
        case $sp_event in
            end) sp_handle_attempt_exit "$sp_slot" "$sp_event_value" $sp_event_details ;;
            tick) sp_handle_tick; echo >&7 ;;
            spawned) sp_handle_slot_started "$sp_slot" "$sp_event_value" ;;
            killed) sp_handle_slot_killed "$sp_slot" ;;
            sample) sp_handle_sample "$sp_slot" "$sp_event_value" $sp_event_details ;;
            sampled) sp_handle_sampler_exit ;;
        esac
    done
}

sp_is_within_idle_timeout() {
    [ -z "$sp_is_draining" ] && { [ -z "$sp_idle_since" ] || [ $((sp_time - sp_idle_since)) -lt "$sp_idle_timeout" ]; }
}

sp_handle_tick() {
    sp_exclude_suspended_time
    sp_poll_job_files
    [ -z "$sp_pending_signals" ] || sp_forward_pending_signals
    [ "$sp_time" -lt $sp_slot_check_at ] || sp_check_slots
    [ -z "$sp_slots_to_kill" ] || sp_start_killer
    sp_sample_due_attempts
    [ -n "$sp_is_draining" ] || kill -0 "$sp_setup_pid" 2>/dev/null || sp_handle_setup_shell_exit
}

# Each tick waits for its acknowledgement: on a slow file system, queued ticks would delay every other event.
# The timer's write or read fails once the worker has exited, for any reason.
sp_run_timer() {
    trap '' PIPE USR1 USR2
    exec 3>"$sp_temporary_directory/events" 4<>"$sp_temporary_directory/sleep_pipe"
    exec 7<"$sp_temporary_directory/tick_acks"
    while echo tick >&3 && read -r _ <&7; do
        # shellcheck disable=SC3045  # this costs no fork
        case ${BASH_VERSION:-3.} in
            3.*) sleep "$sp_tick_seconds" ;;
            *) read -r -t "$sp_tick_seconds" _ <&4 ;;
        esac
    done 2>/dev/null
}

# Attempts that the signal interrupts get no `end` record, whatever their exit statuses.
# shellcheck disable=SC2317  # a trap calls it
sp_handle_signal() {
    trap '' TERM HUP INT
    sp_read_clock
    sp_is_replaced || sp_append_record signalled
    sp_exit_worker
}

# MESSAGE
sp_exit_with_error() {
    sp_read_clock
    sp_is_replaced || sp_retry_write sp_append_record error "$1" || echo "sitepilot: $1" >&2
    sp_exit_worker
}

sp_exit_worker() {
    trap '' TERM HUP INT USR1 USR2
    sp_kill_job_processes $$
    sp_read_clock
    if sp_is_replaced; then
        [ -z "$sp_deferred_record" ] || sp_write_records "$sp_deferred_record"
        sp_for_each_busy_slot sp_record_lost_attempt
    else
        sp_retry_write sp_append_record exited
    fi
    # The scheduler transfers this archive. The journal is its last member, so its presence shows that it is complete.
    [ -z "$sp_uses_file_transfer" ] ||
        (cd "$sp_root" && sp_discard_inputs && tar cf ../results.tar attempts "${sp_job_directory#"$sp_root/"}/journal")
    exit 0
}

# Removes the inputs that staging/stage_in/copy_script.py listed, unless an output may be a link to one.
sp_discard_inputs() {
    for sp_file in "$sp_root"/attempts/*/*.discard; do
        # shellcheck source=/dev/null
        [ ! -f "$sp_file" ] || (cd "${sp_file%.discard}" && [ -z "$(find . -type l)" ] && . "$sp_file")
    done
    return 0
}

sp_initialize_worker "$@"
sp_start_child_processes
sp_run_event_loop
[ -z "$sp_error_message" ] || sp_exit_with_error "$sp_error_message"
sp_exit_worker
