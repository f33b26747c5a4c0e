# shellcheck shell=sh
# Finds processes by a marker in their environment. Unlike a process id, a marker is never reused, and it stays on a
# grandchild that has left its parent, its process group and its session.
#
# A process can clear or overwrite its environment, so on Linux it also inherits a numeric tag: the soft RLIMIT_LOCKS,
# which the kernel does not enforce and shows in /proc/PID/limits.
#
# A node may have thousands of processes, so programs do the searching and the shell loops over none of them.

# TIME. Sets sp_process_tag to 14 digits that identify this worker (empty if limits cannot be read), and applies it.
sp_create_process_tag() {
    sp_process_tag=
    [ ! -e /proc/self/limits ] || sp_process_tag=$((10000000000000 + $$ * 1000000 + $1 / 10000 % 1000000))
    sp_tag_processes 0
}

# SLOT. Tags this shell and its future descendants with sp_process_tag followed by five digits. Slot 0 is the worker.
sp_tag_processes() {
    [ -z "$sp_process_tag" ] || sp_set_lock_limit $((sp_process_tag * 100000 + $1))
}

# dash calls the option -w.
# shellcheck disable=SC3045
sp_set_lock_limit() {
    { ulimit -S -x "$1" || ulimit -S -w "$1"; } 2>/dev/null
}

# MARKER... Prints the ids of the processes whose environment or limits contain any MARKER.
# With -F, busybox would stop at a NUL.
# shellcheck disable=SC2062
sp_find_pids_by_marker() {
    [ $# != 0 ] || return 0 # an empty pattern would match every process
    if [ -e /proc/self/environ ]; then
        printf '%s\n' "$@" | LC_ALL=C grep -ls -f - /proc/[0-9]*/environ /proc/[0-9]*/limits | cut -d / -f 3
    else
        sp_process_listing=$(ps -A -E -ww -o pid= -o command=)
        printf '%s\n' "$sp_process_listing" | grep -F "$(printf '%s\n' "$@")" | sed 's/^ *//; s/ .*//'
    fi
}

# Prints every process's environment.
sp_print_process_environments() {
    if [ -e /proc/self/environ ]; then cat /proc/[0-9]*/environ 2>/dev/null; else ps -A -E -ww -o command=; fi
}

# EXCLUDED_PID. Prints "PID PARENT_PID GROUP_ID" for every other process that is not a zombie.
sp_list_processes() {
    if [ -e /proc/self/stat ]; then
        cut -c 1-60 /proc/[0-9]*/stat 2>/dev/null | sed "/^$1 /d; /) Z [^)]*\$/d; s/(.*) . //" | cut -d ' ' -f 1-3
    else
        ps -A -o state= -o pid= -o ppid= -o pgid= | sed "/^ *Z/d; s/^[^0-9]*//; /^$1 /d"
    fi
}

# EXCLUDED_PID PID... Sets sp_tree_pids to the live processes among these, their groups and their descendants.
# Fails if there are none.
sp_find_process_tree() {
    sp_excluded_pid=$1 sp_tree_pids=''
    shift
    [ $# != 0 ] || return
    sp_process_table=$(sp_list_processes "$sp_excluded_pid")
    sp_search_pids=$(printf '%s\n' "$@" | grep -vx "$sp_excluded_pid")
    while [ -n "$sp_search_pids" ]; do
        sp_found_pids=$(printf '%s\n' "$sp_process_table" | grep -wF "$sp_search_pids" | cut -d ' ' -f 1)
        [ "$sp_found_pids" != "$sp_tree_pids" ] || break
        sp_tree_pids=$sp_found_pids sp_search_pids=$(printf '%s\n%s\n' "$sp_search_pids" "$sp_found_pids" | sort -u)
    done
    [ -n "$sp_tree_pids" ]
}
