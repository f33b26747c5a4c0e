# shellcheck shell=sh disable=SC2034,SC2154  # the worker's files and its settings share their variables
# A slot runs one attempt at a time. It reads attempt ids on stdin, logs each task's process id on stderr and prints
# `end` events on stdout. It has no other descriptor open, so a task inherits none.
#
# inlining.py expands the functions that are marked `@inline`. They take no arguments and do not `return`.

sp_run_slot() {
    trap - TERM HUP INT
    exec <&7 >&8 2>>"$sp_temporary_directory/tasks" 7<&- 8>&-
    sp_export_slot_gpus
    BASH_ARGV0=bash
    sp_initialize_strict_shell
    sp_initialize_tmpdirs
    sp_initialize_daemon_detection
    sp_bind_slot_to_cpus
    # The slot's own globs may match nothing, so a `failglob` from `setup` applies to the commands alone.
    sp_shell_options=''
    # shellcheck disable=SC3044
    [ -z "${BASH_VERSION-}" ] || ! shopt -q failglob || { shopt -u failglob && sp_shell_options='shopt -s failglob; '; }
    export SITEPILOT_TASK='' SITEPILOT_ATTEMPT=''
    while sp_read_number; do
        sp_attempt_id=$sp_number sp_attempt_path=$sp_root/attempts/$((sp_number / sp_shard_size))/$sp_number
        sp_is_strict='' sp_wrapped_command='' sp_outputs='' sp_output_patterns='' sp_writes_probe='' sp_uses_scratch='' \
            sp_work_directory=$sp_attempt_path sp_stage_in_command='' sp_prestaging_test=false sp_cause=prepare \
            sp_command='' sp_uses_container='' sp_claimed_attempt_id=none sp_attempt_cpu_ticks='' \
            sp_exit_status=1 SITEPILOT_TASK='' SITEPILOT_ATTEMPT=$SITEPILOT_JOB$sp_attempt_id:
        # shellcheck source=/dev/null
        command . "$sp_attempt_path.claim"
        if sp_prepare_attempt; then
            sp_cause=- SECONDS=0
            sp_launch_task # nothing may test its status: that would switch off the command's `set -e`
        fi </dev/null >"$sp_attempt_path.out" 2>"$sp_attempt_path.err"
        if [ "$sp_exit_status" = 0 ]; then
            sp_task_pid=$!
            echo "$sp_attempt_id $sp_task_pid" >&2
            [ -n "$sp_process_tag" ] || sp_save_task_group "$sp_task_pid"
            wait "$sp_task_pid"
            sp_exit_status=$?
            # shellcheck disable=SC3044  # or bash keeps every finished job, and each fork gets slower
            [ -z "${BASH_VERSION-}" ] || disown -a
            [ -z "$sp_uses_container" ] || sp_verify_container_start
            if sp_has_background_processes; then
                sp_run_unmeasured sp_wait_for_background_processes "$sp_task_pid" >>"$sp_attempt_path.err" ||
                    [ $sp_exit_status != 0 ] || sp_exit_status=1 sp_cause=open-output
            fi
            [ -n "$sp_process_tag" ] || sp_save_task_group ''
        fi
        [ -z "$sp_uses_scratch" ] || sp_run_unmeasured sp_release_scratch 2>>"$sp_attempt_path.err" ||
            [ $sp_exit_status != 0 ] || sp_exit_status=1 sp_cause=full
        [ -z "$sp_tmpdir" ] || sp_release_tmpdir
        # If the quota is full this stays empty, which the engine sees even if space is freed before it collects.
        [ -z "$sp_writes_probe" ] || echo 2>/dev/null >"$sp_attempt_path.probe"
        [ $sp_exit_status = 0 ] || PATH=$sp_worker_path sp_save_stderr_tail "$sp_attempt_path.err" $sp_exit_status
        # A scheduler may signal the task just before the slot. The delay keeps that from being recorded as its exit.
        # shellcheck disable=SC3028  # SECONDS stays 0 in other shells
        [ $((sp_exit_status > 128 || SECONDS >= 10)) = 0 ] || PATH=$sp_worker_path sleep 0.1
        [ $sp_cause = prepare ] || sp_add_child_cpu_time
        echo "end $sp_slot $sp_exit_status $sp_cause $sp_attempt_cpu_ticks"
    done
}

# Enters the attempt's directory, and gives it its inputs, its TMPDIR and its variables.
# @inline
sp_prepare_attempt() {
    { [ "$sp_claimed_attempt_id" = "$sp_attempt_id" ] || ! echo "cannot read $sp_attempt_path.claim" >&2; } &&
        { [ -z "$sp_uses_scratch" ] || sp_create_scratch; } &&
        command cd "$sp_work_directory" &&
        { [ -d "$sp_tmpdir" ] || sp_create_tmpdir; } &&
        { [ -z "$sp_directory_exports" ] || eval "$sp_directory_exports"; } &&
        { [ -z "$sp_stage_in_command$sp_uses_container$sp_uses_scratch" ] || sp_fill_directory; }
}

# @inline
sp_fill_directory() {
    { [ -z "$sp_stage_in_command" ] || eval "$sp_prestaging_test" ||
        (PATH=$sp_worker_path && eval "$sp_stage_in_command"); } &&
        { [ -z "$sp_uses_container" ] || sp_prepare_container; } &&
        { [ -z "$sp_uses_scratch" ] || sp_register_scratch; }
}

# Reads one line into sp_number. A profile's TMOUT interrupts `read`, also within a line, with a status above 128.
# @inline
sp_read_number() {
    read -r sp_number || { [ $? -gt 128 ] && sp_continue_number; }
}

sp_continue_number() {
    until read -r sp_digits; do
        [ $? -gt 128 ] || return
        sp_number=$sp_number$sp_digits
    done
    sp_number=$sp_number$sp_digits
}

# Starts the command as `bash -c` would, in a process group of its own, so that its `kill 0` signals only the task.
# It runs in the background, since job control would report a suspended foreground task as finished.
# Sets sp_exit_status to 0 if it has started.
# shellcheck disable=SC2016,SC2086
# @inline
sp_launch_task() {
    sp_apply_strict_shell
    sp_command_prefix="trap - USR1 USR2; $sp_shell_options$sp_strict_prefix"
    [ -z "${BASH_VERSION-}" ] || set -m
    case ${BASH_VERSION:+bash}:$sp_command in
        :*) { trap - USR1 USR2 && exec $sp_new_shell_command -c "$sp_command_prefix$sp_command"; } & ;;
        # In a subshell these would be the worker's.
        *'$$'* | *'${$}'* | *PPID*) sp_exec_new_shell & ;;
        # The command may not parse inside parentheses, or may list the worker's names, which are slow to unset.
        *[\(\)\\$sp_newline]* | *'<<'* | *set* | *declare* | *compgen*)
            sp_command="set +m; $sp_unset_worker_names; $sp_command_prefix$sp_command"
            sp_evaluate_command &
            ;;
        # Outside an eval, bash execs the last program instead of forking again.
        *)
            sp_command="(set +m; $sp_command_prefix$sp_command$sp_newline) &"
            sp_evaluate_command
            ;;
    esac
    sp_exit_status=$?
    set +m
}

# A new bash inherits only what is exported, so this exports every variable and function that `setup` defined.
# shellcheck disable=SC2086,SC2163,SC3028,SC3044,SC3045
sp_exec_new_shell() {
    [ -z "${sp_variable_names-}" ] || export $sp_variable_names
    for sp_name in $(compgen -A function -X 'sp_*'); do export -f "${sp_name?}"; done
    trap - USR1 USR2 # a new shell cannot trap a signal that it inherits as ignored
    exec "$BASH" -c "$sp_command_prefix$sp_command" bash
}

# Call before `setup`, which may change PATH.
# shellcheck disable=SC2016,SC3044
sp_initialize_launcher() {
    if [ -n "${BASH_VERSION-}" ]; then
        # bash names the file and line of an eval in its errors. From this file they read as those of `bash -c`.
        echo 'sp_evaluate_command() { eval "$sp_command"; }' >"$sp_temporary_directory/bash"
        shopt -u sourcepath
        # shellcheck source=/dev/null
        cd "$sp_temporary_directory" && . "${POSIXLY_CORRECT+./}bash" && command -v sp_evaluate_command >/dev/null &&
            cd "$sp_root" || exit
        shopt -s sourcepath
        sp_unset_worker_names="unset -f $(compgen -A function sp_ | tr '\n' ' '); unset -v \${!sp_*}"
    else
        # Only bash can give a background command its own process group and its SIGINT. Other shells need programs.
        sp_new_shell_command="$(command -v setsid) $(command -v sh)"
        ! env --default-signal true 2>/dev/null ||
            sp_new_shell_command="$(command -v env) --default-signal $sp_new_shell_command"
    fi
}

# STDERR_PATH [EXIT_STATUS]. Writes the slot's `.tail` file, which the worker copies into the `end` record.
sp_save_stderr_tail() {
    {
        [ $# = 1 ] || sp_print_failed_command "$2"
        [ ! -s "$1" ] || sp_print_file_tail "$1"
    } >"$sp_temporary_directory/$sp_slot.tail"
}
