# shellcheck shell=sh disable=SC2154
# Creates and examines replicas on a site. The caller sets $sp_root.

# Prints "MODE MTIME SIZE PATH" for each path that can be opened. NFS may serve stat() from its cache after a purge.
stat_replicas() {
    can_open_files "$@" || for path; do # each `set` copies all the arguments, so the usual case avoids this loop
        shift
        if true <"$path"; then set -- "$@" "$path"; fi
    done
    [ $# = 0 ] || stat -c '%a %Y %s %n' "$@" || stat -f '%Lp %m %z %N' "$@"
} 2>/dev/null

can_open_files() {
    for path; do
        true <"$path" || return
    done
}

# Prints one line for each path, which starts with its SHA-256.
print_digests() {
    if command -v sha256sum >/dev/null; then sha256sum "$@"; else shasum -a 256 "$@"; fi
}

# Like print_digests, for one file. OpenSSL starts more slowly, but uses the processor's SHA instructions.
print_large_digest() {
    openssl dgst -sha256 -r <"$1" 2>/dev/null || print_digests - <"$1"
}

# Hard-links or else copies the files $2... into the directory $1, which has no entry with any of their names.
link_files() {
    directory=$1
    shift
    cp -lL "$@" "$directory" 2>/dev/null && return
    for path; do
        rm -f "$directory/${path##*/}" && { cp -lL "$path" "$directory" 2>/dev/null || cp -pL "$path" "$directory"; } ||
            return
    done
}

# OUTPUT LINK UTC_TIME. Makes LINK read-only. A file with further names, which may be the user's, is copied first.
protect_replica() {
    # shellcheck disable=SC2012,SC2046  # the second field is the link count
    set -- "$@" $(ls -ld "$2" | cut -c 1-24)
    if [ -L "$1" ] || [ "$5" -gt 2 ]; then rm -f "$2" && cp -pL "$1" "$2" || return; fi
    TZ=UTC0 touch -t "$3" "$2" && chmod a-w "$2"
}

# Prints the size of the partial upload $1.
print_partial_size() {
    wc -c 2>/dev/null <"$sp_root/$1.partial" || echo 0
}

# PATH OFFSET. Appends stdin to a partial upload, or starts it again if OFFSET is 0.
append_partial_file() {
    trap '' PIPE
    (umask 077 && mkdir -p "$sp_root/${1%/*}" && { [ "$2" != 0 ] || rm -f "$sp_root/$1.partial"; } &&
        exec cat >>"$sp_root/$1.partial") && return
    cat >/dev/null
    return 1
}

# PATH SIZE MODE UTC_TIME [DIGEST]. Verifies a partial upload, and renames it to PATH.UTC_TIME.
commit_partial_file() {
    partial_path=$sp_root/$1.partial
    if [ "$(wc -c <"$partial_path")" -eq "$2" ] && { [ -z "${5-}" ] || print_large_digest "$partial_path" | grep -q "^$5"; }; then
        TZ=UTC0 touch -t "$4" "$partial_path" && chmod "$3" "$partial_path" && mv -f "$partial_path" "$sp_root/$1.$4"
    else
        rm -f "$partial_path"
        echo "the uploaded file is truncated or damaged; the disk or quota may be full" >&2
        return 1
    fi
}
