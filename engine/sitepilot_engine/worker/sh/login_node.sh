# shellcheck shell=sh disable=SC2154  # protocol.py defines sp_shard_size
# The functions that the engine calls on a login node, in a long-lived sh whose working directory is the run's root.

# PATH TEXT. NFS reports a full quota only at close(), which sh ignores, so this and sp_append_lines read back.
sp_write_file() {
    printf %s "$2" >"$1" || return
    sp_has_content "$1" "$2" || sp_report_lost_write "$1"
}

# PATH TEXT BYTE_COUNT. The leading newline keeps an earlier, truncated write from running into TEXT.
sp_append_lines() {
    printf '\n%s\n' "$2" 2>/dev/null >>"$1" || { mkdir -p "${1%/*}" && printf '\n%s\n' "$2" >>"$1"; } || return
    [ "$(tail -c $(($3 + 1)) "$1")" = "$2" ] || sp_report_lost_write "$1"
}

# FILENAME SOURCE. Keeps an intact copy, since jobs may be reading it, and replaces any other atomically.
sp_install_worker() {
    sp_has_content "$1" "$2" 2>/dev/null || { sp_write_file worker.new "$2" && mv worker.new "$1"; }
}

# PATH TEXT
sp_has_content() {
    [ "$(cat "$1" && echo .)" = "$2." ]
}

sp_report_lost_write() {
    echo "$1: I/O error: the data was not stored" >&2
    return 1
}

# JOB_ID=OFFSET... For each journal with new bytes, prints a record separator, a line with JOB_ID and those bytes.
sp_poll_journals() {
    if [ $# = 1 ]; then # comparing sizes first saves forks only for several journals, and costs requests
        job_id=${1%=*}
        printf '\036%s\n' "$job_id"
        tail -c +$((${1#*=} + 1)) "jobs/$((job_id / sp_shard_size))/$job_id/journal" 2>/dev/null
        return 0
    fi
    journal_paths=
    for job_offset; do
        journal_path=jobs/$((${job_offset%=*} / sp_shard_size))/${job_offset%=*}/journal
        # Opening a file revalidates its cached size. Given several files, GNU wc calls stat() before it opens them.
        true 2>/dev/null <"$journal_path" && journal_paths="$journal_paths $journal_path"
    done
    [ -n "$journal_paths" ] || return 0
    # shellcheck disable=SC2086
    wc -c $journal_paths 2>/dev/null | {
        for job_offset; do eval "offset_$job_offset"; done
        while read -r size journal_path; do
            [ "$journal_path" != total ] || continue
            job_id=${journal_path%/journal}
            job_id=${job_id##*/}
            eval "offset=\$offset_$job_id"
            [ "$size" -le "$offset" ] || { printf '\036%s\n' "$job_id" && tail -c +$((offset + 1)) "$journal_path"; }
        done
    }
}

# HAS_WORKER_EXITED ATTEMPT_ID... Tries to create each claim, and prints "revoked ATTEMPT_ID" or "claimed ATTEMPT_ID".
# If HAS_WORKER_EXITED is 1, a claim that is empty, or that cannot be created for lack of space, counts as revoked.
sp_revoke_assignments() {
    has_worker_exited=$1
    shift
    set -C
    for attempt_id; do
        claim_path=attempts/$((attempt_id / sp_shard_size))/$attempt_id.claim result=claimed first_line=
        [ -d "${claim_path%/*}" ] || mkdir -p "${claim_path%/*}"
        { result=revoked && echo revoked; } >"$claim_path" || read -r first_line <"$claim_path"
        [ "$first_line" != revoked ] || result=revoked
        # The cached size may be stale, so it only confirms what the read found, in case that failed.
        [ "$has_worker_exited" != 1 ] || [ -n "$first_line" ] || [ -s "$claim_path" ] || result=revoked
        echo "$result $attempt_id"
    done 2>/dev/null
    set +C
}

# JOB_DIRECTORY... Extracts each complete results archive that the scheduler transferred from a node.
sp_extract_results() {
    for job_directory; do
        archive_path=$job_directory/results.tar journal_path=$job_directory/journal
        true 2>/dev/null <"$archive_path" || continue # revalidates its cached size
        if [ ! -s "$archive_path" ] || [ -s "$journal_path" ]; then continue; fi
        tar tf "$archive_path" "$journal_path" >/dev/null 2>&1 || continue
        if tar xf "$archive_path"; then rm -f "$archive_path" "$job_directory/work.tar"; else : >"$journal_path"; fi
    done
}

# PATH OFFSET MAX_BYTES. Prints the file's size, and then its bytes from OFFSET. A negative OFFSET counts from the end.
sp_read_log() {
    true 2>/dev/null <"${1%/*}" # drops a cached negative look-up
    size=$(wc -c 2>/dev/null <"$1") || size=0
    echo "$size"
    [ "$size" = 0 ] || tail -c +$((1 + ($2 >= 0 ? $2 : size + $2 > 0 ? size + $2 : 0))) "$1" | head -c "$3"
}

# PROGRAM... Imports a login shell's variables if any PROGRAM is not on PATH, and prints those that are still missing.
sp_find_programs() {
    for shell in "${SHELL:-sh}" bash; do
        for program; do command -v "$program" >/dev/null || break; done
        command -v "$program" >/dev/null && return
        variables=$(echo 'exec /bin/sh -c "echo; echo sitepilot-variables; export -p"' | "$shell" -l 2>/dev/null)
        case $variables in *sitepilot-variables*) command eval "${variables#*sitepilot-variables}" 2>/dev/null ;; esac
    done
    for program; do command -v "$program" >/dev/null || echo "$program"; done
}

# Prints and removes the job ids that workers have left in `started`.
sp_take_started_jobs() {
    set -- started/*
    [ "$1" = 'started/*' ] || { printf '%s\n' "$@" && rm -f "$@"; }
}
