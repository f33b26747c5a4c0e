# shellcheck shell=sh disable=SC2034,SC2154  # the worker's files and its settings share their variables
# Processes that outlive their task's shell. The slot waits while they use CPU or extend a file, and then kills them.
#
# Detection uses only builtins, so a task that leaves no process costs no fork.

sp_background_idle_timeout=10000000
sp_background_timeout=600000000

# Sets sp_reaper_pids to init and the worker's ancestors: an orphan becomes the child of one of them.
# Sets sp_nearest_reaper_pid to the one that adopts a test orphan.
sp_find_reaper_pids() {
    sp_reaper_pids=' 1 ' sp_parent_pid=$$
    while sp_read_process_status "$sp_parent_pid"; do sp_reaper_pids="$sp_reaper_pids$sp_parent_pid "; done
    sp_nearest_reaper_pid=''
    sp_pid=$(sleep 10 >/dev/null & echo $!)
    ! sp_read_process_status "$sp_pid" || sp_nearest_reaper_pid=$sp_parent_pid
    kill -s KILL "$sp_pid"
} 2>/dev/null

# Call once in each slot.
sp_initialize_daemon_detection() {
    sp_own_slot_pid='' sp_slot_tag="$((${sp_process_tag:-1} * 100000 + sp_slot)) "
    read -r sp_own_slot_pid _ </proc/self/stat
    sp_file_contains /proc/self/limits "$sp_slot_tag" || sp_slot_tag=''
} 2>/dev/null

# PID. Sets sp_process_state, sp_parent_pid and sp_cpu_ticks. Fails if there is no such process.
sp_read_process_status() {
    read -r sp_stat_line <"/proc/$1/stat" || return
    # shellcheck disable=SC2086
    set -- ${sp_stat_line##*) }
    sp_process_state=${1-} sp_parent_pid=${2-} sp_cpu_ticks="${12-} ${13-} ${14-} ${15-}"
}

# Succeeds if sp_task_pid left a process. sp_daemon_pids has those outside its process group.
# @inline
sp_has_background_processes() {
    sp_daemon_pids='' sp_attempt_marker=SITEPILOT_ATTEMPT=$SITEPILOT_ATTEMPT
    kill -0 "-$sp_task_pid"
    sp_group_status=$?
    sp_list_orphan_pids
    [ "$sp_orphan_pids" = "${sp_unrelated_pids-}" ] || sp_collect_daemon_pids
    [ $sp_group_status = 0 ] || [ -n "$sp_daemon_pids" ]
} 2>/dev/null

# Sets sp_orphan_pids to a list that includes every orphan of this job.
# The watchdog is a child of the nearest reaper, so an empty list of children means that the reaper has exited.
# @inline
sp_list_orphan_pids() {
    sp_entry=''
    read -r sp_entry <"/proc/$sp_nearest_reaper_pid/task/$sp_nearest_reaper_pid/children"
    sp_orphan_pids=" $sp_entry "
    [ -n "$sp_entry" ] || sp_list_possible_orphan_pids
}

# Sets sp_orphan_pids to the children of sp_reaper_pids, or to every visible process if /proc does not list children.
sp_list_possible_orphan_pids() {
    sp_orphan_pids=' '
    if [ -r /proc/1/task/1/children ]; then
        for sp_pid in $sp_reaper_pids; do
            sp_entry=''
            read -r sp_entry <"/proc/$sp_pid/task/$sp_pid/children"
            sp_orphan_pids="$sp_orphan_pids$sp_entry "
        done
    else
        sp_unrelated_pids='' # a process that is no orphan yet may become one
        for sp_file in /proc/[0-9]*; do sp_orphan_pids="$sp_orphan_pids${sp_file#/proc/} "; done
    fi
}

# Appends the attempt's orphans to sp_daemon_pids. Those in sp_unrelated_pids were examined before.
sp_collect_daemon_pids() {
    # A later pass finds a daemon that forked again during the one before.
    for sp_pass in 1 2; do
        sp_list_orphan_pids
        [ "$sp_orphan_pids" != "${sp_unrelated_pids-}" ] || return 0
        sp_known_pids=${sp_unrelated_pids-} sp_unrelated_pids=$sp_orphan_pids
        for sp_pid in $sp_orphan_pids; do
            case $sp_known_pids in *" $sp_pid "*) continue ;; esac
            sp_is_attempt_process "$sp_pid" || continue
            sp_daemon_pids="$sp_daemon_pids $sp_pid"
            sp_unrelated_pids="${sp_unrelated_pids%% "$sp_pid" *} ${sp_unrelated_pids#* "$sp_pid" }"
        done
        [ -z "$sp_daemon_pids" ] || return 0
    done
}

# PID. Succeeds for a live orphan with the slot's tag or, if tags are unavailable, the attempt's marker (processes.sh).
# The slot itself is an orphan if the setup shell was killed.
# shellcheck disable=SC3067  # dash and busybox have -O
sp_is_attempt_process() {
    [ -O "/proc/$1" ] && [ "$1" != "$sp_own_slot_pid" ] || return
    if [ -n "$sp_slot_tag" ]; then
        sp_file_contains "/proc/$1/limits" "$sp_slot_tag"
    else
        sp_file_contains "/proc/$1/environ" "$sp_attempt_marker"
    fi && sp_read_process_status "$1" && [ "$sp_process_state" != Z ] || return
    case $sp_reaper_pids in *" $sp_parent_pid "*) ;; *) return 1 ;; esac
}

# FILE TEXT. bash reads up to each NUL; other shells drop NULs and read lines.
# shellcheck disable=SC2086
sp_file_contains() {
    sp_entry=''
    while read -r ${BASH_VERSION:+-d ''} sp_entry || [ -n "$sp_entry" ]; do
        case $sp_entry in *"$2"*) return 0 ;; esac
        sp_entry=''
    done <"$1"
    return 1
}

# TASK_PID. Returns when the task's processes have exited or were killed.
# Fails, with a message on stdout, if a killed process had a declared output open for writing.
# shellcheck disable=SC2030,SC2046,SC2086  # the lists are split on purpose
sp_wait_for_background_processes() (
    sp_tree_pids='' sp_group_id=$1
    unset SITEPILOT_ATTEMPT # or the search would find its own programs
    export PATH="$sp_worker_path" LC_ALL=C
    sp_elapsed_time=0 sp_idle_time=0 sp_previous_activity=''
    sp_read_clock
    while sp_find_process_tree $$ $sp_group_id $sp_tree_pids $sp_daemon_pids \
        $(sp_find_pids_by_marker "$sp_attempt_marker"); do
        sp_activity=$(sp_print_activity $sp_tree_pids) sp_previous_time=$sp_time
        sp_read_clock
        # The time for which the job was suspended does not count.
        sp_interval=$((sp_time - sp_previous_time > 3000000 ? 3000000 : sp_time - sp_previous_time))
        sp_elapsed_time=$((sp_elapsed_time + sp_interval)) sp_idle_time=$((sp_idle_time + sp_interval))
        [ "$sp_activity" = "$sp_previous_activity" ] || sp_idle_time=0 sp_previous_activity=$sp_activity
        if [ $((sp_idle_time >= sp_background_idle_timeout || sp_elapsed_time >= sp_background_timeout)) = 1 ]; then
            sp_open_output=$(sp_find_open_output $sp_tree_pids)
            sp_terminate_processes $$ "$sp_group_id $sp_tree_pids" "$sp_attempt_marker"
            [ -n "$sp_open_output" ] || exit 0
            echo "sitepilot: a background process had the output $sp_open_output open for writing when it was" \
                "killed, $((sp_elapsed_time / 1000000)) s after the command exited"
            exit 1
        fi
        if [ $sp_elapsed_time -lt 2000000 ]; then sleep 0.1; else sleep 0.5; fi
        sp_daemon_pids=''
        sp_collect_daemon_pids
    done
    sleep 0.1 # a scheduler that ends the job may have signalled these processes just before the slot
    exit 0
) 2>/dev/null

# PID... Prints text that changes when one of these processes uses CPU or extends a file.
# shellcheck disable=SC2046
sp_print_activity() {
    [ -e /proc/self/stat ] || { ps -o pid= -o time= -p "$(echo "$@" | tr ' ' ,)"; return; }
    for sp_pid; do sp_read_process_status "$sp_pid" && echo "$sp_pid $sp_cpu_ticks"; done
    set -- $(sp_list_writable_descriptors "$@")
    [ $# = 0 ] || stat -L -c %s "$@"
}

# PID... Prints /proc/PID/fd/N for each regular file that is open for writing. The link's mode is the access mode.
# shellcheck disable=SC2044  # the names are numbers
sp_list_writable_descriptors() {
    for sp_pid; do
        for sp_file in $(find "/proc/$sp_pid/fd" -type l -perm -200); do [ ! -f "$sp_file" ] || echo "$sp_file"; done
    done
}

# PID... Prints the first file that they have open for writing and that is, or is below, a declared output.
# sp_outputs has the quoted paths of the outputs, and sp_output_patterns the quoted `case` patterns of the globs.
# shellcheck disable=SC2254,SC3013
sp_find_open_output() {
    sp_descriptors=$(sp_list_writable_descriptors "$@") sp_directory=$(pwd -P)
    for sp_descriptor in $sp_descriptors; do
        sp_open_file=$(readlink "$sp_descriptor") sp_ancestor=$sp_open_file
        while [ -n "$sp_ancestor" ]; do
            eval "set -- $sp_outputs"
            for sp_output; do [ ! "$sp_ancestor" -ef "./$sp_output" ] || break 2; done
            eval "set -- $sp_output_patterns"
            for sp_output; do case $sp_ancestor in "$sp_directory"/$sp_output) break 2 ;; esac; done
            sp_ancestor=${sp_ancestor%/*}
        done
        [ -z "$sp_ancestor" ] || { printf '%s\n' "${sp_open_file#"$sp_directory"/}" && return; }
    done
}
