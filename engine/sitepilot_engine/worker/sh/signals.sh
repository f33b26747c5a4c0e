# shellcheck shell=sh disable=SC2034,SC2154  # the worker's files and its settings share their variables
# Signals from the scheduler: warnings are forwarded to the tasks, and a termination waits for them.

sp_scheduler_kill_grace=900000000 # longer than any known scheduler's, which therefore sends the KILL

sp_trap_signals() {
    sp_pending_signals=''
    trap sp_handle_termination_signal TERM HUP INT
    trap 'sp_pending_signals="$sp_pending_signals USR1"' USR1
    trap 'sp_pending_signals="$sp_pending_signals USR2"' USR2
}

# shellcheck disable=SC2317  # a trap calls it
sp_handle_termination_signal() {
    [ -z "$sp_is_batch" ] || sp_kill_grace=$sp_scheduler_kill_grace sp_is_in_scheduler_grace=1
    sp_handle_signal
}

# Each task's shell receives the signal, as the shell of a job of its own would.
sp_forward_pending_signals() {
    sp_signals=$sp_pending_signals sp_pending_signals=''
    for sp_signal in $sp_signals; do sp_for_each_busy_slot sp_signal_task; done
}

sp_signal_task() {
    kill -s "$sp_signal" "$(sp_print_task_pid)" 2>/dev/null
}

# Prints the process id of the shell of sp_attempt_id.
sp_print_task_pid() {
    sed -n "s/^$sp_attempt_id //p" "$sp_temporary_directory/tasks"
}
