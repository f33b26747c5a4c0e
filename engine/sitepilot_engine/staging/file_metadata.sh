# shellcheck shell=sh
# Prints file metadata as lines of "CTIME MTIME SIZE PATH", with times in seconds. Every path starts with "./".

# Sets $stat_flag and $stat_format for the stat of GNU, busybox or BSD.
select_stat_format() {
    stat_flag=-c stat_format='%Z %Y %s %n'
    stat -c %Z / >/dev/null 2>&1 || stat_flag=-f stat_format='%c %m %z %N'
}

# Runs the function $visit on batches of the entries at or below the paths, without following links.
# Directories are included only if $include_directories is set. An unreadable one is stored in $unreadable_directory.
walk_tree() {
    is_first=1
    for path; do
        [ -z "$is_first" ] || { set -- && is_first=; }
        if [ -d "$path" ] && [ ! -L "$path" ]; then
            [ -z "$include_directories" ] || set -- "$@" "$path"
            [ -r "$path" ] && [ -x "$path" ] || unreadable_directory=$path
            walk_tree "$path"/* "$path"/.[!.]* "$path"/..?*
        elif [ -f "$path" ]; then
            true 2>/dev/null <"$path" # revalidates the attributes that NFS has cached
            set -- "$@" "$path"
        fi
        [ $# -lt 100 ] || { "$visit" "$@"; set --; }
    done
    [ $# = 0 ] || "$visit" "$@"
}

stat_entries() { stat "$stat_flag" "$stat_format" "$@" || stat_failed=1; }

stat_entries_and_targets() {
    stat_entries "$@"
    stat -L "$stat_flag" "$stat_format" "$@"
}

# Prints the files and directories at or below the paths: one line for the entry, and one for a link's target.
print_metadata() {
    select_stat_format
    visit=stat_entries_and_targets include_directories=1
    walk_tree "$@"
    for link; do
        [ ! -L "$link" ] || walk_tree "$link"/* "$link"/.[!.]* "$link"/..?*
    done
} 2>/dev/null

stat_regular_files() {
    for file; do
        shift
        [ -L "$file" ] || set -- "$@" "$file"
    done
    [ $# = 0 ] || stat_entries "$@"
}

# Prints the regular files below the directory $1. Fails unless the list is complete.
print_regular_files() {
    select_stat_format
    visit=stat_regular_files include_directories='' unreadable_directory='' stat_failed=''
    walk_tree "$1"
    [ -z "$unreadable_directory" ] || echo "$unreadable_directory is not readable" >&2
    [ -z "$unreadable_directory$stat_failed" ]
}

# Writes the metadata of the paths $2... to the file $1, unless none of them exists.
save_snapshot() {
    snapshot=$1 has_match=
    shift
    for path; do
        true 2>/dev/null <"${path%/*}" # revalidates cached negative look-ups
        [ ! -e "$path" ] || { has_match=1 && break; }
    done
    [ -n "$has_match" ] || return 0
    metadata=$(print_metadata "$@")
    # NFS reports a full quota only at close(), which sh ignores, so the snapshot is read back.
    if ! { [ -n "$metadata" ] && printf '%s\n' "$metadata" >"$snapshot" && [ "$(cat "$snapshot")" = "$metadata" ]; }; then
        echo "cannot write $snapshot: the disk or quota may be full" >&2
        return 1
    fi
    # A rewrite within the same second would leave the metadata unchanged, so wait if a ctime may be that recent.
    select_stat_format
    newest=$(LC_ALL=C sort -n "$snapshot" | tail -n 1)
    for now in "$(date +%s)" "$(stat "$stat_flag" "$stat_format" "$snapshot")"; do
        [ "${newest%% *}" -lt $((${now%% *} - 2)) ] || { sleep 1 && break; }
    done
}
