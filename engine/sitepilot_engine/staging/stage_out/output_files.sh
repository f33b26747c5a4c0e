# shellcheck shell=sh disable=SC2154
# Lists and archives the files of attempts on a site. The caller sets $sp_root and $sp_newline.
#
# NFS caches sizes and negative look-ups. Opening a file revalidates its size, and opening a directory its entries.
#
# Each record is a kind character, a path and a NUL. A later record for a path overrides an earlier one.
#   f file          d directory    - absent       o outside link    b broken link
#   c link cycle    u unreadable   s special      @ working dir     # start of a section
#   q empty write probe

print_record() { printf '%s%s\0' "$1" "$2"; }

# Opens and closes $1, without a fork. Fails if it cannot be read.
revalidate() { true 2>/dev/null <"$1"; }

revalidate_directories() {
    for directory; do
        [ ! -d "$directory" ] || revalidate "$directory"
    done
}

# Starts a section, changes to the directory $1 and prints its resolved path.
enter_directory() {
    print_record '#' ''
    cd -P "$1" 2>/dev/null && print_record @ "$PWD"
}

# Sets $real_path to the resolved path of $1, and fails if that is outside the current directory.
is_inside_directory() {
    real_path=$(readlink -f "$1" && echo .)
    real_path=${real_path%"$sp_newline".}
    case $real_path/ in "${PWD%/}"/*) ;; *) return 1 ;; esac
}

# Lists the paths $2... recursively. $1 holds the link targets visited so far, for cycle detection.
list_paths() {
    [ $# -gt 1 ] || return 0
    printf 'f%s\0' "$@"
    for path; do
        # Most paths are regular files, for which the printf above is sufficient.
        [ -f "$path" ] && [ ! -L "$path" ] && revalidate "$path" && continue
        [ "$path" = "$1" ] || classify_path "$1" "$path"
    done
}

classify_path() {
    case $2/ in */./* | */../*) return ;; esac # some shells let .* match these
    if [ -L "$2" ]; then
        [ -e "$2" ] || { print_record b "$2" && return; }
        is_inside_directory "$2" || { print_record o "$2" && return; }
        case $1 in *"//$real_path//"*) print_record c "$2" && return ;; esac
        set -- "$1$real_path//" "$2"
    fi
    [ ! -f "$2" ] || revalidate "$2"
    if [ ! -e "$2" ]; then
        print_record - "$2"
    elif [ ! -r "$2" ] || { [ -d "$2" ] && [ ! -x "$2" ]; }; then
        print_record u "$2"
    elif [ -d "$2" ]; then
        print_record d "$2"
        list_paths "$1" "$2"/* "$2"/.[!.]* "$2"/..?*
    elif [ ! -f "$2" ]; then
        print_record s "$2"
    fi
}

# Fails if an ancestor of one of the paths is a link that resolves outside the current directory.
are_ancestors_inside() {
    checked_directory=.
    for descendant; do
        ancestor=${descendant%/*}
        [ "$ancestor" = "$checked_directory" ] && continue
        while [ "$ancestor" != . ] && [ ! -L "$ancestor" ]; do ancestor=${ancestor%/*}; done
        [ "$ancestor" = . ] || is_inside_directory "$ancestor" || return
        checked_directory=${descendant%/*}
    done
}

# Prints the section of one output. The arguments are the paths that it expands to.
list_output() {
    print_record '#' ''
    if are_ancestors_inside "$@"; then
        list_paths // "$@"
    else
        for match; do
            if are_ancestors_inside "$match"; then list_paths // "$match"; else print_record o "$match"; fi
        done
    fi
}

# Prints a section with the nonempty logs among the arguments.
list_logs() {
    print_record '#' ''
    for log; do
        case $log in *\**) continue ;; esac # an unmatched glob
        # A log that is not listed is deleted. An open that may create it bypasses a cached negative look-up.
        revalidate "$log" || true 2>/dev/null >>"$log"
        [ ! -s "$log" ] || print_record f "$log"
    done
}

# Reports the write probe $1 if the worker created it and its content was lost.
check_write_probe() {
    if revalidate "$1" && [ ! -s "$1" ]; then print_record q "$1"; fi
}

# Lists a few of the files among $2... that are not older than the claim $1, without following links.
list_new_files() {
    for path; do
        [ "$printed_count" -lt 200 ] && [ "$visited_count" -lt 200000 ] || return 0
        visited_count=$((visited_count + 1))
        # shellcheck disable=SC3013
        if [ "$path" = "$1" ] || { [ ! -e "$path" ] && [ ! -L "$path" ]; }; then
            continue
        elif [ -d "$path" ] && [ ! -L "$path" ]; then
            list_new_files "$1" "$path"/* "$path"/.[!.]*
        elif [ ! "$1" -nt "$path" ]; then
            print_record f "$path"
            printed_count=$((printed_count + 1))
        fi
    done
}

sample_new_files() {
    printed_count=0 visited_count=0
    list_new_files "$1" ./* ./.[!.]*
}

# Writes a tar archive of absolute paths, given as ./PATH, and dereferences links.
write_archive() {
    cd / && COPYFILE_DISABLE=1 TAR_OPTIONS=--no-unquote tar -chf - "$@"
}
