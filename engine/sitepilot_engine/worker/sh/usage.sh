# shellcheck shell=sh disable=SC2034,SC2154  # the worker's files and its settings share their variables
# Measures each attempt's CPU time and peak memory, and detects idle attempts. It reads only /proc.
#
# The slot reads the CPU time of its exited children, which costs no fork. One sampler process measures all the
# attempts that are due; an attempt that ends within sp_first_sample_age is never sampled.
#
# A sampled attempt ID has sp_next_sample_at_ID and sp_usage_ID. CPU times are in clock ticks, and sizes in KiB.

sp_first_sample_age=1000000
sp_min_sample_interval=400000
sp_max_sample_interval=10000000
sp_max_report_interval=60000000
sp_idle_report_threshold=10000000
# A `usage` record has the reports of all the attempts that are due. Each opens the journal, so they are kept apart.
sp_min_record_interval=5000000
sp_busy_record_interval=30000000 # unless an attempt is younger than sp_new_attempt_age
sp_new_attempt_age=25000000

# Runs in the slot. Adds the CPU time of the children that exited since the previous call to sp_attempt_cpu_ticks.
# @inline
sp_add_child_cpu_time() {
    [ -n "$sp_own_slot_pid" ] &&
        read -r _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ sp_user_ticks sp_system_ticks _ </proc/self/stat &&
        sp_attempt_cpu_ticks=$((sp_attempt_cpu_ticks + sp_user_ticks + sp_system_ticks - sp_child_cpu_ticks)) \
            sp_child_cpu_ticks=$((sp_user_ticks + sp_system_ticks))
}

# COMMAND... Runs in the slot. The CPU time of COMMAND is not charged to the attempt.
sp_run_unmeasured() {
    sp_add_child_cpu_time
    "$@"
    set -- $? "$sp_attempt_cpu_ticks"
    sp_add_child_cpu_time
    sp_attempt_cpu_ticks=$2
    return "$1"
}

sp_initialize_sampling() {
    sp_sampler_pid='' sp_sample_check_at=0 sp_recorded_at=0 sp_is_record_due=''
}

# Call at each tick.
sp_sample_due_attempts() {
    [ "$sp_time" -ge "$sp_sample_check_at" ] && [ "$sp_busy_slot_count" != 0 ] && [ -e /proc/self/stat ] || return 0
    if [ -n "$sp_sampler_pid" ]; then
        kill -0 "$sp_sampler_pid" 2>/dev/null || sp_sampler_pid='' # any event that it sent precedes the next tick
        return
    fi
    sp_sample_check_at=$((sp_time + sp_min_sample_interval / 2)) sp_due_slots=''
    sp_for_each_busy_slot sp_schedule_sample
    [ -n "$sp_due_slots" ] || return 0
    # shellcheck disable=SC2086
    sp_run_sampler $sp_due_slots </dev/null >/dev/null 2>&1 8>&- &
    sp_sampler_pid=$!
}

sp_load_slot_times() {
    eval "sp_attempt_age=\$((sp_time - sp_slot_started_at_$sp_slot)) \
        sp_attempt_idle_timeout=\$sp_slot_idle_timeout_$sp_slot"
}

# Adds sp_slot to sp_due_slots if its attempt is due. The interval is an eighth of the attempt's age.
sp_schedule_sample() {
    sp_load_slot_times
    eval "sp_due_at=\${sp_next_sample_at_$sp_attempt_id-0}"
    [ "$sp_attempt_age" -ge $sp_first_sample_age ] && [ "$sp_time" -ge "$sp_due_at" ] || return 0
    sp_interval=$((sp_attempt_age / 8 < sp_max_sample_interval ? sp_attempt_age / 8 : sp_max_sample_interval))
    [ $((sp_attempt_idle_timeout && sp_interval > sp_attempt_idle_timeout / 4)) = 0 ] ||
        sp_interval=$((sp_attempt_idle_timeout / 4))
    [ $sp_interval -ge $sp_min_sample_interval ] || sp_interval=$sp_min_sample_interval
    eval "sp_next_sample_at_$sp_attempt_id=$((sp_time + sp_interval))"
    sp_due_slots="$sp_due_slots $sp_slot"
}

# SLOT... Sends a `sample` event for each slot whose attempt has a process, and then `sampled`.
# shellcheck disable=SC2013,SC2086
sp_run_sampler() {
    for sp_match in $(grep -asHo -e "${sp_process_tag:-no tag}[0-9]\{5\}" \
        -e "SITEPILOT_ATTEMPT=${SITEPILOT_JOB}[0-9][0-9]*:" /proc/[0-9]*/limits /proc/[0-9]*/environ); do
        sp_pid=${sp_match#/proc/} sp_marker=${sp_match%:}
        sp_pid=${sp_pid%%/*} sp_marker=${sp_marker##*:}
        case $sp_match in
            */limits:[0-9]*) sp_slot=$((sp_marker % 100000)) ;;
            */environ:SITEPILOT*) eval "sp_slot=\${sp_attempt_slot_$sp_marker-0}" ;;
            *) continue ;;
        esac
        eval "sp_pids=\${sp_attempt_pids_$sp_slot-} sp_slot_pid=\${sp_slot_pid_$sp_slot-}"
        case " $sp_slot_pid $sp_pids " in *" $sp_pid "*) continue ;; esac
        eval "sp_attempt_pids_$sp_slot='$sp_pids $sp_pid'"
    done
    for sp_slot; do
        eval "sp_attempt_id=\$sp_slot_attempt_$sp_slot sp_pids=\${sp_attempt_pids_$sp_slot-}"
        sp_load_usage "$sp_attempt_id"
        sp_measure_processes $sp_pids &&
            echo "sample $sp_slot $sp_attempt_id $sp_total_ticks $sp_peak_size $sp_total_ticks/$sp_written_bytes" >&3
    done
    echo sampled >&3
}

# PID... Sets sp_total_ticks and sp_written_bytes, and raises sp_peak_size. Fails if none of the processes is alive.
#
# The peak is the larger of any one process's high-water mark and of the memory that they hold together.
sp_measure_processes() {
    sp_total_ticks=0 sp_written_bytes=0 sp_resident_size=0
    for sp_pid; do sp_add_process_usage "$sp_pid"; done
    [ $sp_resident_size != 0 ] || return
    # Resident sizes count a shared page once for each process. Proportional sizes do not, but are slow to read.
    [ $sp_resident_size -gt "$sp_peak_size" ] || return 0
    sp_proportional_size=0
    # shellcheck disable=SC2013,SC2046
    for sp_size in $(grep -hs ^Pss: $(printf '/proc/%s/smaps_rollup ' "$@")); do
        case $sp_size in [0-9]*) sp_proportional_size=$((sp_proportional_size + sp_size)) ;; esac
    done
    [ -e /proc/self/smaps_rollup ] || sp_proportional_size=$sp_resident_size # before Linux 4.14
    sp_peak_size=$((sp_proportional_size > sp_peak_size ? sp_proportional_size : sp_peak_size))
}

# PID. The offsets of stdout and stderr show output growth also where /proc has no I/O counters.
sp_add_process_usage() {
    sp_read_process_status "$1" || return
    for sp_ticks in $sp_cpu_ticks; do sp_total_ticks=$((sp_total_ticks + sp_ticks)); done
    for sp_file in status io fdinfo/1 fdinfo/2; do
        while read -r sp_key sp_value _; do
            case $sp_key in
                VmHWM:) sp_peak_size=$((sp_value > sp_peak_size ? sp_value : sp_peak_size)) ;;
                VmRSS:) sp_resident_size=$((sp_resident_size + sp_value)) && break ;;
                wchar: | pos:) sp_written_bytes=$((sp_written_bytes + sp_value)) && break ;;
            esac
        done <"/proc/$1/$sp_file"
    done
}

# ATTEMPT_ID. Sets the variables that sp_save_usage has stored. sp_activity is empty before the first sample.
sp_load_usage() {
    eval "set -- \${sp_usage_$1-}"
    sp_used_ticks=${1-0} sp_peak_size=${2-0} sp_activity=${3-} sp_last_activity_at=${4-0} sp_is_idle=${5-0}
    sp_was_reported_idle=${6-0} sp_report_due_at=${7-0}
}

sp_save_usage() {
    eval "sp_usage_$sp_attempt_id='$sp_used_ticks $sp_peak_size $sp_activity $sp_last_activity_at \
        $sp_is_idle $sp_was_reported_idle $sp_report_due_at'"
}

# SLOT ATTEMPT_ID CPU_TICKS PEAK_SIZE ACTIVITY. ACTIVITY changes when a process uses CPU or writes.
sp_handle_sample() {
    sp_slot=$1
    eval "sp_attempt_id=\$sp_slot_attempt_$1"
    [ "$sp_attempt_id" = "$2" ] || return
    sp_load_slot_times
    sp_load_usage "$2"
    sp_used_ticks=$(($3 > sp_used_ticks ? $3 : sp_used_ticks)) # an orphan's CPU time disappears when it exits
    sp_job_age=$((sp_time - sp_start_time))                    # which excludes suspensions
    [ "$5" = "$sp_activity" ] || sp_last_activity_at=$sp_job_age
    sp_peak_size=$4 sp_activity=$5 sp_idle_time=$((sp_job_age - sp_last_activity_at))
    sp_is_idle=$((sp_idle_time >= sp_idle_report_threshold))
    sp_save_usage
    [ $((sp_attempt_idle_timeout && sp_idle_time >= sp_attempt_idle_timeout)) = 0 ] || sp_mark_for_kill idle
    sp_interval=$((sp_attempt_age < sp_new_attempt_age ? sp_min_record_interval : sp_busy_record_interval))
    [ $((sp_time - sp_recorded_at)) -lt $sp_interval ] || ! sp_is_report_due || sp_is_record_due=1
}

sp_is_report_due() {
    [ -n "$sp_activity" ] && [ $((sp_time >= sp_report_due_at || sp_is_idle != sp_was_reported_idle)) = 1 ]
}

# A quiet worker leaves the record to sp_poll_job_files, unless a short file_grace leaves it no interval for that.
sp_handle_sampler_exit() {
    [ -z "$sp_sampler_pid" ] || wait "$sp_sampler_pid"
    sp_sampler_pid=''
    [ -z "$sp_slots_to_kill" ] || sp_start_killer
    [ -n "$sp_is_record_due" ] || return 0
    [ $((sp_time - sp_recorded_at)) -ge $((4 * sp_busy_record_interval)) ] || ! sp_is_quiet || return 0
    sp_write_usage_record
}

# A record that cannot be written is dropped, since a later one replaces it.
sp_write_usage_record() {
    sp_usage_reports=''
    sp_for_each_busy_slot sp_add_usage_report
    [ -z "$sp_usage_reports" ] || sp_append_record usage "${sp_usage_reports# }" 2>/dev/null
    sp_recorded_at=$sp_time sp_is_record_due=''
}

# Adds the attempt in sp_slot to sp_usage_reports, if that is due. The next report is due when its age has doubled.
sp_add_usage_report() {
    sp_load_usage "$sp_attempt_id"
    sp_is_report_due || return 0
    sp_load_slot_times
    sp_idle_time=$((sp_is_idle * (sp_time - sp_start_time - sp_last_activity_at)))
    sp_usage_reports="$sp_usage_reports $sp_attempt_id:$sp_used_ticks:$sp_peak_size:$sp_idle_time"
    sp_report_due_at=$((sp_time + (sp_attempt_age < sp_max_report_interval ? sp_attempt_age : sp_max_report_interval)))
    sp_was_reported_idle=$sp_is_idle
    sp_save_usage
}

# [CPU_TICKS]. Sets sp_final_usage to CPU_TICKS:PEAK_SIZE, if the ended sp_attempt_id has a sample.
sp_take_final_usage() {
    sp_load_usage "$sp_attempt_id"
    [ -z "$sp_activity" ] || sp_final_usage=$((${1:-0} > sp_used_ticks ? ${1:-0} : sp_used_ticks)):$sp_peak_size
    unset "sp_next_sample_at_$sp_attempt_id" "sp_usage_$sp_attempt_id"
}
