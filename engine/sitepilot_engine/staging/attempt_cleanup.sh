# shellcheck shell=sh
# Removes what finished attempts leave on a site. The current directory is the run's root.

# Removes the empty logs of the attempt directories in the arguments. Opening a file revalidates its size on NFS.
remove_empty_logs() {
    for attempt_path; do
        for log in "$attempt_path.out" "$attempt_path.err"; do
            if true <"$log" && [ ! -s "$log" ]; then echo "$log"; fi
        done
    done | xargs rm -f
} 2>/dev/null

# Sets $path to the path $2 in the attempt directory $1. Fails if an ancestor is a link, which leads to other files.
resolve_inner_path() {
    path=$1/$2
    ancestor=${path%/*}
    while [ "$ancestor" != "${1%/*}" ]; do
        [ ! -L "$ancestor" ] || return
        ancestor=${ancestor%/*}
    done
}

# Prints those of the paths $2... that are inside the attempt directory $1.
list_inner_paths() {
    attempt_path=$1
    shift
    for name; do
        if resolve_inner_path "$attempt_path" "$name"; then printf '%s\0' "$path"; fi
    done
}

# Prints the inputs $2... of the attempt directory $1 that are older than its claim, and so were not written by the task.
# shellcheck disable=SC3013
list_unchanged_inputs() {
    attempt_path=$1
    shift
    for name; do
        resolve_inner_path "$attempt_path" "$name" && [ -f "$path" ] && [ ! -L "$path" ] && true <"$path" &&
            [ "$attempt_path.claim" -nt "$path" ] && printf '%s\0' "$path"
    done
} 2>/dev/null

# Removes directories, even if a task made some in them read-only.
remove_directories() {
    rmdir "$@" || rm -rf "$@" && return
    for path; do
        [ ! -d "$path" ] || [ -L "$path" ] || chmod -R u+rwx "$path"
    done
    rm -rf "$@"
} 2>/dev/null
