# shellcheck shell=sh disable=SC2034,SC2154  # the worker's files and its settings share their variables
# Kills a job's processes if its worker dies before it has done so itself.
#
# A scheduler without cgroups finds a job's processes by parent, process group or session, and so misses the ones that
# were reparented or called setsid. The watchdog escapes it in the same way. It blocks on a pipe that only the worker
# holds open for writing, on descriptor 8: a child of the worker that may outlive it must close that descriptor.

sp_start_watchdog() {
    mkfifo "$sp_temporary_directory/watchdog" || return
    exec 8<>"$sp_temporary_directory/watchdog"
    (
        trap '' TERM HUP INT USR1 USR2
        set -- sh "$sp_root/$0" --watchdog "$sp_temporary_directory" "$SITEPILOT_JOB" "$sp_process_tag"
        ! command -v setsid || set -- setsid "$@"
        unset SITEPILOT_JOB
        sp_set_lock_limit unlimited
        exec 7<"$sp_temporary_directory/watchdog" 3>&- 4>&- 5<&- 6<&- 8>&- 9<&-
        cd / && { "$@" <&7 & }
    ) >/dev/null 2>&1
}

# TEMPORARY_DIRECTORY JOB_MARKER PROCESS_TAG. A worker that has killed its processes has also removed the directory.
sp_run_watchdog() {
    sp_temporary_directory=$1 SITEPILOT_JOB=$2 sp_process_tag=$3 sp_kill_grace=0
    read -r _
    sp_select_clock
    [ ! -d "$sp_temporary_directory" ] || sp_kill_job_processes $$
    exit
}

[ "${1-}" != --watchdog ] || sp_run_watchdog "$2" "$3" "$4"
