# shellcheck shell=sh disable=SC2034,SC2154  # the worker's files and its settings share their variables
# The setup shell runs the site's `setup`, and then forks a slot for each spawn request.
# It is a subshell, so `setup` cannot change the worker's own state.

sp_run_setup_shell() {
    set --
    trap '' USR1 USR2 # a scheduler may signal every process of the job
    sp_initialize_launcher
    sp_capture_job_environment
    sp_find_reaper_pids
    [ -z "${BASH_VERSION-}" ] || eval "$sp_exported_functions"
    if [ -z "$sp_setup" ] && [ -n "$sp_inherits_engine_environment$sp_uses_file_transfer" ]; then
        sp_export_task_resources
        sp_export_site_variables
    else
        sp_saved_shell_options=$(set +o) sp_variable_names=$(sp_list_variable_names)
        # No helper function runs these: `declare` would make their variables local to it.
        exec >"$sp_job_directory/setup.log" 2>&1
        [ -n "${BASH_VERSION-}" ] || set -a # with no bash, a task is a new sh, which sees only what is exported
        sp_begin_profile
        for sp_file in /etc/profile "$(sp_find_user_profile)"; do
            # shellcheck source=/dev/null
            [ ! -r "$sp_file" ] || . "$sp_file"
        done
        sp_end_profile
        sp_export_task_resources
        sp_export_site_variables
        # shellcheck disable=SC3028,SC3047,SC3054  # a failing line of `setup` itself, not of a script that it reads
        [ -z "${BASH_VERSION-}" ] ||
            trap 'sp_exit_status=$?; [ "${BASH_SOURCE[0]}" != "$0" ] || exit $sp_exit_status' ERR
        eval "$sp_setup"
        sp_exit_status=$?
        [ $sp_exit_status = 0 ] || exit $sp_exit_status
        sp_restore_shell_options
    fi
    sp_configure_task_environment
    sp_spawn_slots
}

# shellcheck disable=SC3044
sp_list_variable_names() {
    [ -z "${BASH_VERSION-}" ] || compgen -v
}

# Reverts the options and traps of `setup` that would break the slots. An EXIT trap stays, and runs at the end.
# shellcheck disable=SC3047
sp_restore_shell_options() {
    set +e
    eval "$sp_saved_shell_options"
    unset IFS sp_saved_shell_options sp_setup
    [ -z "${BASH_VERSION-}" ] || trap - ERR DEBUG
    trap - HUP INT QUIT PIPE CHLD
    trap exit TERM
    trap '' USR1 USR2
    sp_variable_names=$(sp_list_variable_names | PATH=$sp_worker_path grep -vxF "$sp_variable_names" |
        PATH=$sp_worker_path grep -v ^sp_)
}

sp_spawn_slots() {
    exec 8>"$sp_temporary_directory/events" 7<"$sp_temporary_directory/spawn_requests"
    sp_find_gpus
    sp_find_slot_cpus
    while sp_read_number <&7; do
        sp_slot=$sp_number
        if [ -n "$sp_slot" ] && [ "$sp_slot" -le "$sp_slot_count" ]; then
            { { sp_tag_processes "$sp_slot"; sp_run_slot; } & } 7<>"$sp_temporary_directory/$sp_slot"
            echo "spawned $sp_slot $!" >&8
        fi
    done
}

# Runs in the worker. Sets sp_error_message if `setup` failed.
sp_handle_setup_shell_exit() {
    wait "$sp_setup_pid"
    sp_exit_status=$? sp_is_draining=1
    [ -z "$sp_idle_since" ] || return # it had spawned slots, so `setup` succeeded and the shell was killed
    sp_error_message="setup failed with exit $sp_exit_status"
    [ $sp_exit_status != 0 ] || sp_error_message="setup ended its own shell, by exit or exec"
    [ ! -e "$sp_temporary_directory/reading_profile" ] ||
        sp_error_message="/etc/profile or your login profile ended the shell with exit $sp_exit_status"
    sp_stderr_tail=$(sp_print_file_tail "$sp_job_directory/setup.log" 2>/dev/null |
        sed 's/worker-[-0-9a-f]*\.sh: [a-z: ]*[0-9]*: \(eval: \)*//g')
    sp_error_message=$sp_error_message${sp_stderr_tail:+: $sp_stderr_tail}
}
