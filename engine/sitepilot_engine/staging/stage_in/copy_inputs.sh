# shellcheck shell=sh disable=SC2154
# Copies inputs into the current directory, on a node. The worker sets $sp_root.

# Copies the files $2... from the store $1. With GNU tar, the process count is constant.
copy_inputs() {
    store=$sp_root/$1
    shift
    # A pipeline returns only its last command's status, so each side reports its failure on descriptor 3.
    # GNU tar exits 1 if a ctime changes, as when another link to a replica is removed. Other tars' copies are compared.
    failed=$({
        { (cd "$store" && COPYFILE_DISABLE=1 TAR_OPTIONS=--no-unquote exec tar -cf - "$@") || [ $? = 1 ] || echo read >&3; } |
            TAR_OPTIONS='' tar -xpof - || echo write >&3
    } 3>&1)
    [ -z "$failed" ] || return
    # Only GNU tar reports an error from close(), which is where NFS reports a full quota.
    case $(TAR_OPTIONS='' tar --version 2>&1) in *'GNU tar'*) ;; *) compare_copies "$@" ;; esac
}

# Fails unless each of the given files equals its original in $store.
compare_copies() {
    for path; do
        cmp "$store/$path" "$path" >&2 || return
    done
}

# Fails unless the replica $1 has the size and mtime $2: a task that ran since its upload may have changed it.
check_replica() {
    true <"$1" && [ "$(stat -c '%s %Y' "$1" 2>/dev/null || stat -f '%z %m' "$1")" = "$2" ] && return
    echo "$1 has been changed or removed" >&2
    return 1
}

clone_file() { cp -p --reflink=always "$1" "$2" 2>/dev/null || { rm -f "$2" && return 1; }; }

# REPLICA PATH 'SIZE MTIME'
copy_large_input() {
    { clone_file "$1" "$2" || cp -pf "$1" "$2"; } && check_replica "$1" "$3" && check_replica "$2" "$3"
}

# REPLICA PATH 'SIZE MTIME'
link_large_input() {
    { clone_file "$1" "$2" || ln "$1" "$2" 2>/dev/null || cp -pf "$1" "$2"; } && check_replica "$2" "$3"
}

# QUOTED_PATH. The worker runs the `.discard` script before it archives the attempt's directory.
discard_after_job() {
    [ -z "${sp_uses_file_transfer-}" ] || printf 'rm -f %s\n' "$1" >>"$sp_attempt_path.discard"
}
