# shellcheck shell=sh disable=SC2034,SC2154  # the worker's files and its settings share their variables
# The journal, which only this worker writes and journal_parser.py reads, and the clock for its timestamps.

sp_newline='
'

# RECORD_TYPE [FIELDS]. Stores the record, after any in sp_deferred_record.
sp_append_record() {
    sp_write_records "$sp_deferred_record$1 $sp_time ${2-} .$sp_newline"
}

# TEXT. A record starts a line and ends with a full stop, so a truncated one corrupts no other.
# The file is opened each time, since NFS shows a write to other machines only once the file is closed.
# NFS reports a full quota only at close(), which sh ignores, so this fails unless TEXT can be read back.
# Descriptor 9 follows the end of the journal, so that this costs no fork.
sp_write_records() {
    if printf %s "$sp_record_prefix$1" >>"$sp_job_directory/journal" && sp_read_remainder <&9; then
        case $sp_stored_text in *"$1"*) ;; *) sp_has_recent_records "$1" ;; esac &&
            sp_record_prefix='' sp_deferred_record='' && return
    fi
    # A failed write can leave a partial line or a hole. `rewrite` tells the reader not to wait for the rest.
    sp_record_prefix="${sp_newline}rewrite $sp_newline"
    return 1
}

# TEXT. Opens the journal again, in case descriptor 9 was served from a stale cache.
sp_has_recent_records() {
    case $(tail -n 20 "$sp_job_directory/journal" | LC_ALL=C tr -d '\000')$sp_newline in *"$1"*) return 0 ;; esac
    return 1
}

# Sets sp_stored_text to the complete lines that remain on stdin. bash takes those after the last NUL, in one read.
if [ -n "${BASH_VERSION-}" ]; then
    # shellcheck disable=SC3045
    sp_read_remainder() { while IFS= read -r -d '' sp_stored_text; do :; done; }
else
    sp_read_remainder() {
        sp_stored_text=''
        while IFS= read -r sp_stored_line; do sp_stored_text=$sp_stored_text$sp_stored_line$sp_newline; done
    }
fi

sp_open_journal() {
    sp_deferred_record='' sp_record_prefix=$sp_newline # an earlier worker may have left a partial line
    true >>"$sp_job_directory/journal" || return
    exec 9<"$sp_job_directory/journal"
    [ "$sp_generation" = 1 ] || cat <&9 >/dev/null
}

# PATTERN. Prints the last complete record whose type matches this extended regular expression.
sp_find_last_record() {
    LC_ALL=C tr '\000' '\n' <"$sp_job_directory/journal" | LC_ALL=C grep -aE "^($1) .* \\.\$" | tail -n 1
}

# COMMAND... Repeats a write, and so blocks the worker, until it succeeds or the job's directory is removed.
sp_write_when_possible() {
    until "$@" || [ ! -d "$sp_job_directory" ]; do
        echo "sitepilot: waiting for disk space to write $sp_job_directory/journal" >&2
        ! sp_is_superseded || sp_handle_signal
        sleep 1
    done
}

# COMMAND... Repeats a failed write a few times, where waiting indefinitely would hold an idle allocation.
sp_retry_write() {
    for sp_retry_delay in 1 1 1; do
        "$@" && return
        [ -d "$sp_job_directory" ] || return
        sleep $sp_retry_delay
    done
    "$@" || ! echo "sitepilot: cannot write in $sp_job_directory: the disk or quota may be full" >&2
}

# PATH. Prints the last 600 bytes as one line, with a unit separator for each newline.
sp_print_file_tail() {
    tail -c 600 "$1" | LC_ALL=C tr '\n\000\036' '\037  '
}

# Defines sp_read_clock, which sets sp_time, with the finest clock that costs no fork. It lags by up to
# sp_clock_resolution.
# shellcheck disable=SC2317,SC3028,SC3060
sp_select_clock() {
    if [ -n "${BASH_VERSION-}" ] && [ -n "${EPOCHREALTIME-}" ]; then
        sp_clock_resolution=0
        sp_read_clock() { sp_time=${EPOCHREALTIME/[!0-9]/}; }
    elif [ -r /proc/uptime ]; then
        sp_clock_resolution=10000 sp_boot_time=0
        sp_read_clock() {
            IFS='. ' read -r sp_time sp_centiseconds _ </proc/uptime
            sp_time=$((sp_boot_time + sp_time * 1000000 + (1$sp_centiseconds - 100) * 10000))
        }
        sp_date=$(date +%s%6N)
        case $sp_date in *[!0-9]* | ??????????) sp_date=$(date +%s)500000 ;; esac
        sp_read_clock
        sp_boot_time=$((sp_date - sp_time))
    else
        sp_clock_resolution=1000000
        sp_read_clock() { sp_time=$(date +%s)000000; }
    fi
    sp_read_clock
}
