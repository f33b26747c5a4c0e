# shellcheck shell=sh
# Finds processes by a mark in their environment. Unlike a process id, a mark is never used again, and it stays on a
# grandchild that has left its parent, its process group and its session.
#
# A node may have thousands of processes, so programs do the searching and the shell loops over none of them.

# Prints the ids of the processes whose environment holds any of these words. With -F, busybox would stop at a NUL.
# shellcheck disable=SC2062
sp_marked() {
    [ $# != 0 ] || return 0 # to grep, an empty pattern is every process
    if [ -e /proc/self/environ ]; then
        printf '%s\n' "$@" | LC_ALL=C grep -ls -f - /proc/[0-9]*/environ | cut -d / -f 3
    else
        sp_listing=$(ps -A -E -ww -o pid= -o command=)
        printf '%s\n' "$sp_listing" | grep -F "$(printf '%s\n' "$@")" | sed 's/^ *//; s/ .*//'
    fi
}

# Prints every process's environment.
sp_environments() {
    if [ -e /proc/self/environ ]; then cat /proc/[0-9]*/environ 2>/dev/null; else ps -A -E -ww -o command=; fi
}

# Prints "ID PARENT GROUP" for every living process but $1.
sp_processes() {
    if [ -e /proc/self/stat ]; then
        cut -c 1-60 /proc/[0-9]*/stat 2>/dev/null | sed "/^$1 /d; /) Z [^)]*\$/d; s/(.*) . //" | cut -d ' ' -f 1-3
    else
        ps -A -o state= -o pid= -o ppid= -o pgid= | sed "/^ *Z/d; s/^[^0-9]*//; /^$1 /d"
    fi
}

# SPARED ID... Sets sp_family to the living among these processes, their groups and their descendants, or fails.
sp_find_family() {
    sp_spared=$1 sp_family=''
    shift
    [ $# != 0 ] || return
    sp_table=$(sp_processes "$sp_spared") sp_wanted=$(printf '%s\n' "$@" | grep -vx "$sp_spared")
    while [ -n "$sp_wanted" ]; do
        sp_found=$(printf '%s\n' "$sp_table" | grep -wF "$sp_wanted" | cut -d ' ' -f 1)
        [ "$sp_found" != "$sp_family" ] || break
        sp_family=$sp_found sp_wanted=$(printf '%s\n%s\n' "$sp_wanted" "$sp_found" | sort -u)
    done
    [ -n "$sp_family" ]
}

# shellcheck shell=sh disable=SC2034,SC2154  # the worker's files and its settings share their variables
# The journal, which only this worker writes, and the clock that dates it. journal.py reads it.

sp_newline='
'

# KIND [FIELDS]. A record stands between a newline and a full stop, so that one that was cut off harms no other.
# The file is opened each time, since NFS shows a write to other machines only once the file is closed.
sp_record() {
    printf '\n%s .\n' "$1 $sp_time ${2-}" >>"$sp_folder/journal"
}

# For a record that must not be lost: nothing else happens until the disk has room for it, or the run is removed.
sp_insist() {
    until sp_record "$@" || [ ! -d "$sp_folder" ]; do
        echo "sitepilot: waiting for room to write $sp_folder/journal" >&2
        sleep 1
    done
}

# Prints the end of a file as one line.
sp_tail() {
    tail -c 600 "$1" | LC_ALL=C tr '\n\000\036' '\037  '
}

# Defines sp_clock, which sets sp_time, from the finest clock that costs no fork. It may lag by up to sp_grain.
# shellcheck disable=SC2317,SC3028,SC3060
sp_set_clock() {
    if [ -n "${BASH_VERSION-}" ] && [ -n "${EPOCHREALTIME-}" ]; then
        sp_grain=0
        sp_clock() { sp_time=${EPOCHREALTIME/[!0-9]/}; }
    elif [ -r /proc/uptime ]; then
        sp_grain=10000 sp_boot=0
        sp_clock() {
            IFS='. ' read -r sp_time sp_hundredths _ </proc/uptime
            sp_time=$((sp_boot + sp_time * 1000000 + (1$sp_hundredths - 100) * 10000))
        }
        sp_date=$(date +%s%6N)
        case $sp_date in *[!0-9]* | ??????????) sp_date=$(date +%s)500000 ;; esac
        sp_clock
        sp_boot=$((sp_date - sp_time))
    else
        sp_grain=1000000
        sp_clock() { sp_time=$(date +%s)000000; }
    fi
    sp_clock
}

# shellcheck shell=sh disable=SC2034,SC2154  # the worker's files and its settings share their variables
# A lane runs one attempt after another. It reads their numbers, notes their process ids on stderr and prints their ends.
# With no other descriptor open, it has none to hide from a task.

# shellcheck disable=SC3028  # SECONDS stays 0 in other shells
sp_lane() {
    trap - TERM HUP INT
    exec <&7 >&8 2>>"$sp_tmp/tasks" 7<&- 8>&-
    [ "$sp_gpus" = 0 ] || sp_take_gpus
    BASH_ARGV0=bash
    while read -r sp_attempt || { [ $? -gt 128 ] && continue; }; do
        sp_files=$sp_root/attempts/$((sp_attempt / 1000))/$sp_attempt
        sp_where=$sp_files sp_prepare=: sp_cause=prepare
        # shellcheck source=/dev/null
        . "$sp_files.claim"
        export SITEPILOT_TASK SITEPILOT_ATTEMPT="$SITEPILOT_JOB$sp_attempt:"
        {
            command cd "$sp_where" &&
                { [ "$sp_prepare" = : ] || (root=$sp_root nl=$sp_newline PATH=$sp_path && eval "$sp_prepare"); } &&
                sp_cause=- SECONDS=0
            # Nothing may test this call's status: that would switch off the command's `set -e`.
            [ $sp_cause = - ] && sp_launch
        } </dev/null >"$sp_files.out" 2>"$sp_files.err"
        sp_status=$?
        if [ $sp_status = 0 ]; then
            echo "$sp_attempt $!" >&2
            wait $!
            sp_status=$?
        fi
        [ $sp_status = 0 ] || PATH=$sp_path sp_keep_tail "$sp_files.err"
        # A scheduler that ends a job may signal the task a moment before the lane. That must not pass for its own end.
        [ $((sp_status > 128 || SECONDS >= 10)) = 0 ] || PATH=$sp_path sleep 0.1
        echo "end $sp_lane $sp_status $sp_cause"
    done
}

# Starts the command as `bash -c` would, in a process group of its own, so that its `kill 0` reaches nobody else.
# It is in the background because job control would take a task that is only suspended for one that has ended.
# shellcheck disable=SC2016,SC2086
sp_launch() {
    [ -n "${BASH_VERSION-}" ] || { $sp_apart -c "$sp_command" & return; }
    set -m
    case $sp_command in
        # In a subshell these would be the worker's.
        *'$$'* | *'${$}'* | *PPID*) sp_own_shell & ;;
        # Text that might not stay between parentheses, or that might list the worker's names, which are dear to forget.
        *[\(\)\\$sp_newline]* | *'<<'* | *set* | *declare* | *compgen*)
            sp_command="set +m; $sp_forget; $sp_command"
            sp_eval &
            ;;
        # Outside an eval, bash becomes the last program instead of forking again.
        *)
            sp_command="(set +m; $sp_command$sp_newline) &"
            sp_eval
            ;;
    esac
    set -- $?
    set +m
    return "$1"
}

# A new bash sees only what is exported, so all that `setup` defined is.
# shellcheck disable=SC2086,SC2163,SC3028,SC3044,SC3045
sp_own_shell() {
    [ -z "${sp_names-}" ] || export $sp_names
    for sp_name in $(compgen -A function -X 'sp_*'); do export -f "${sp_name?}"; done
    exec "$BASH" -c "$sp_command" bash
}

# Before `setup`, which may change PATH.
# shellcheck disable=SC2016,SC3044
sp_prepare_launches() {
    if [ -n "${BASH_VERSION-}" ]; then
        # bash names the file and line of an eval in its errors. From this file they read as those of `bash -c`.
        echo 'sp_eval() { eval "$sp_command"; }' >"$sp_tmp/bash"
        shopt -u sourcepath
        # shellcheck source=/dev/null
        cd "$sp_tmp" && . "${POSIXLY_CORRECT+./}bash" && cd "$sp_root" || exit
        shopt -s sourcepath
        sp_forget="unset -f $(compgen -A function sp_ | tr '\n' ' '); unset -v \${!sp_*}"
    else
        # Only bash can give a background command its own process group and its SIGINT. Other shells need programs.
        sp_apart="$(command -v setsid) $(command -v sh)"
        ! env --default-signal true 2>/dev/null || sp_apart="$(command -v env) --default-signal $sp_apart"
    fi
}

sp_keep_tail() {
    if [ -s "$1" ]; then sp_tail "$1"; fi >"$sp_tmp/$sp_lane.tail"
}

sp_take_gpus() {
    sp_share=$(((sp_lane - 1) * sp_gpus + 1))-$((sp_lane * sp_gpus))
    CUDA_VISIBLE_DEVICES=$(echo "$sp_devices," | PATH=$sp_path cut -d , -f "$sp_share")
    export CUDA_VISIBLE_DEVICES="${CUDA_VISIBLE_DEVICES%,}"
}

# shellcheck shell=sh disable=SC2034,SC2154  # the worker's files and its settings share their variables
# The setup shell: it runs the site's `setup`, and then makes each lane that the worker asks for as a copy of itself.
# Whatever `setup` does to its shell, the worker's own is untouched.

sp_setup_shell() {
    set --
    sp_prepare_launches
    if [ -z "$sp_setup" ]; then
        sp_environment
    else
        sp_options=$(set +o) sp_names=$(sp_variables)
        # All in this function, since `declare` would make a variable vanish with any that returned.
        exec >"$sp_folder/setup.log" 2>&1
        [ -n "${BASH_VERSION-}" ] || set -a # with no bash, a task is a new sh, which sees only what is exported
        for sp_file in /etc/profile "$(sp_own_profile)"; do
            # shellcheck source=/dev/null
            [ ! -r "$sp_file" ] || . "$sp_file"
        done
        # On the engine's own machine the user has logged in already, and may have put more on PATH since.
        [ -z "$sp_own_path" ] || PATH=$sp_path:$PATH
        sp_environment
        # shellcheck disable=SC3028,SC3047,SC3054  # a failing line of `setup` itself, not of a script that it reads
        [ -z "${BASH_VERSION-}" ] || trap 'sp_status=$?; [ "${BASH_SOURCE[0]}" != "$0" ] || exit $sp_status' ERR
        eval "$sp_setup"
        sp_status=$?
        [ $sp_status = 0 ] || exit $sp_status
        sp_recover
    fi
    sp_make_lanes
}

sp_own_profile() {
    for sp_file in ${BASH_VERSION:+.bash_profile .bash_login} .profile; do
        [ ! -r "$HOME/$sp_file" ] || { echo "$HOME/$sp_file" && return; }
    done
}

# shellcheck disable=SC3044
sp_variables() {
    [ -z "${BASH_VERSION-}" ] || compgen -v
}

# Undoes what would upset the lanes. A trap on EXIT stays, and runs when the worker leaves.
# shellcheck disable=SC3047
sp_recover() {
    set +e
    eval "$sp_options"
    unset IFS sp_options sp_setup
    [ -z "${BASH_VERSION-}" ] || trap - ERR DEBUG
    trap - HUP INT QUIT PIPE CHLD
    trap exit TERM
    sp_names=$(sp_variables | PATH=$sp_path grep -vxF "$sp_names" | PATH=$sp_path grep -v ^sp_)
}

sp_make_lanes() {
    exec 8>"$sp_tmp/events" 7<"$sp_tmp/births"
    [ "$sp_gpus" = 0 ] || sp_count_gpus
    # A profile's TMOUT makes `read` give up, with a status above 128.
    while read -r sp_lane <&7 || { [ $? -gt 128 ] && sp_lane=; }; do
        if [ -n "$sp_lane" ] && [ "$sp_lane" -le "$sp_lanes" ]; then
            { sp_lane & } 7<>"$sp_tmp/$sp_lane"
            echo "born $sp_lane $!" >&8
        fi
    done
}

# There are no more lanes than the devices that the job was given can supply.
sp_count_gpus() {
    sp_count=$(PATH=$sp_path && nvidia-smi -L 2>/dev/null | grep -c ^GPU) || sp_count=$((sp_lanes * sp_gpus))
    sp_devices=${CUDA_VISIBLE_DEVICES:-$(PATH=$sp_path seq -s , 0 $((sp_count - 1)))}
    sp_count=$(($(PATH=$sp_path && echo "$sp_devices" | tr , '\n' | grep -c .) / sp_gpus))
    sp_lanes=$((sp_count < 1 ? 1 : sp_count < sp_lanes ? sp_count : sp_lanes))
}

# This one runs in the worker.
sp_setup_has_ended() {
    wait "$sp_setup_pid"
    sp_status=$? sp_closed=1
    [ -z "$sp_idle_since" ] || return # it had made lanes, so someone has killed it
    sp_trouble="setup failed with exit $sp_status"
    [ $sp_status != 0 ] || sp_trouble="setup ended its own shell, by exit or exec"
    sp_said=$(sp_tail "$sp_folder/setup.log" 2>/dev/null | sed 's/worker\.sh: [a-z: ]*[0-9]*: \(eval: \)*//g')
    sp_trouble=$sp_trouble${sp_said:+: $sp_said}
}

# shellcheck shell=sh disable=SC2034,SC2154  # the worker's files and its settings share their variables
# From an offer in the inbox, through its claim and a lane, to the record of its end.
#
# Lane N has sp_pid_N and, while it is busy, sp_in_N (its attempt), sp_since_N, sp_until_N and sp_killed_for_N.

sp_take_offers() {
    while [ -n "$sp_free" ] && [ -z "$sp_closed$sp_waiting" ]; do
        sp_read "$sp_offer_part" <&5 || { sp_offer_part=$sp_line && return; }
        sp_offer_part=
        command eval "$sp_line"
    done
}

# Completes the line $1 from stdin, into sp_line. It fails if the rest has not been written yet.
sp_read() {
    IFS= read -r sp_line && sp_line=$1$sp_line && return
    sp_line=$1$sp_line
    return 1
}

# The inbox is made of these lines: sp_offer ATTEMPT WALLTIME NEED ASSIGNMENTS LENGTH
# The length exposes a line that was cut off, or that NFS showed with a hole: a part of a command must never run.
sp_offer() {
    [ $# = 5 ] && [ "$5" = ${#4} ] || return
    sp_claim=$sp_root/attempts/$(($1 / 1000))/$1.claim
    if [ $((sp_span && sp_starts >= sp_lanes && sp_time + $3 > sp_born + sp_span)) = 1 ]; then
        [ -e "$sp_claim" ] || sp_closed=1
        return
    fi
    # With noclobber this is an exclusive create: of this worker, its restarts and the engine, only one can win.
    sp_won=
    if { sp_won=1 && printf '# %s\n%s\n' "$sp_life" "$4"; } 2>/dev/null >"$sp_claim"; then
        sp_start "$1" "$2"
    elif [ -n "$sp_won" ] || [ ! -e "$sp_claim" ]; then
        sp_trouble="cannot write $sp_claim: the disk or quota may be full" sp_closed=1
    fi
}

# ATTEMPT WALLTIME
sp_start() {
    sp_clock
    sp_insist start "$1"
    sp_lane=${sp_free%% *} sp_free=${sp_free#* }
    echo "$1" 1<>"$sp_tmp/$sp_lane"
    sp_busy=$((sp_busy + 1)) sp_starts=$((sp_starts + 1)) sp_deadline=$(($2 ? sp_time + $2 + sp_grain : 0))
    eval "sp_lane_of_$1=$sp_lane sp_in_$sp_lane=$1 sp_since_$sp_lane=$sp_time sp_until_$sp_lane=$sp_deadline"
    [ $sp_deadline = 0 ] || sp_patrol_by $sp_deadline
    [ -n "$sp_shared" ] || sp_closed=1
    # One lane is kept spare, so that there are only as many as the work needs.
    [ -n "$sp_free" ] || [ "$sp_made" = "$sp_lanes" ] || echo $((sp_made += 1)) >&4
}

# LANE PID
sp_lane_is_born() {
    eval "sp_pid_$1=$2 sp_in_$1='' sp_killed_for_$1=''"
    sp_free="$1 $sp_free" sp_idle_since=$sp_time
}

# LANE STATUS CAUSE
sp_reported() {
    eval "sp_killed_for=\$sp_killed_for_$1"
    [ -z "$sp_killed_for" ] || return
    sp_ended "$@"
    sp_free="$1 $sp_free"
}

# LANE STATUS CAUSE
sp_ended() {
    eval "sp_attempt=\$sp_in_$1 sp_since=\$sp_since_$1 sp_in_$1="
    sp_said=
    [ "$2" = 0 ] || IFS= read -r sp_said <"$sp_tmp/$1.tail"
    sp_insist end "$sp_attempt $2 $3 $sp_said"
    unset "sp_lane_of_$sp_attempt"
    sp_busy=$((sp_busy - 1)) sp_idle_since=$sp_time
    case $2$3 in 0-) sp_failures=0 ;; *kill) ;; *) sp_count_failure ;; esac
}

# A broken node fails everything at once. It must not get through its whole backlog before the engine can judge.
sp_count_failure() {
    [ "$sp_patience" = 1 ] || [ $((sp_time - sp_since)) -le 10000000 ] || return
    [ $((sp_failures += 1)) -lt "$sp_patience" ] || sp_wait
}

sp_wait() {
    [ -n "$sp_waiting" ] || sp_insist waiting
    sp_waiting=1
}

# shellcheck shell=sh disable=SC2034,SC2154  # the worker's files and its settings share their variables
# What the engine tells a worker.

sp_obey() {
    # Opening the files again makes NFS show what has been added.
    true <"$sp_folder/orders" && true <"$sp_folder/inbox" || sp_closed=1
    while sp_read "$sp_order_part" <&6; do
        sp_order_part=
        command eval "$sp_line"
    done
    sp_order_part=$sp_line
}

# The orders are made of these lines: sp_order WORD NUMBER .
sp_order() {
    [ "${3-}" = . ] || return
    case $1 in
        go) sp_waiting='' sp_failures=0 sp_patience=$2 ;;
        span) sp_span=$(($2 * 1000000)) ;;
        kill) eval "sp_lane=\${sp_lane_of_$2-}" && [ -n "$sp_lane" ] && sp_condemn kill ;;
        stay) sp_linger=$((sp_time - ${sp_idle_since:-$sp_time} + $2 * 1000000)) ;;
        leave) sp_closed=1 ;;
        stop) sp_closed=1 && sp_each_busy_lane sp_condemn kill ;;
        ping) sp_record alive ;;
    esac
}

# shellcheck shell=sh disable=SC2034,SC2154  # the worker's files and its settings share their variables
# Ending attempts: on an order, at their walltime, or because their lane has died.
#
# The lane goes with its attempt, and a new one is made. The end is recorded only once every process has gone.

sp_grace=5000000 # between TERM and KILL
sp_patrol_pause=3000000
sp_longest_silence=10000000

sp_each_busy_lane() {
    sp_lane=0
    while [ $((sp_lane += 1)) -le "$sp_made" ]; do
        eval "sp_attempt=\${sp_in_$sp_lane-}"
        [ -z "$sp_attempt" ] || "$@"
    done
}

sp_patrol() {
    sp_patrol_at=$((sp_time + sp_patrol_pause))
    sp_each_busy_lane sp_inspect
    [ "$sp_busy" = 0 ] || echo >&4 # only when it wakes does dash bury a dead lane
}

# Ticks come every second at least. A longer silence is a job that was suspended, and no part of any walltime.
sp_discount_suspension() {
    sp_gap=$((sp_time - sp_ticked)) sp_ticked=$sp_time
    [ $sp_gap -gt "$sp_longest_silence" ] || return
    sp_born=$((sp_born + sp_gap))
    sp_each_busy_lane sp_put_off_deadline
}

# One that started within the gap is excused only the time since.
sp_put_off_deadline() {
    eval "sp_deadline=\$sp_until_$sp_lane sp_age=\$((sp_time - sp_since_$sp_lane))"
    eval "sp_until_$sp_lane=$((sp_deadline ? sp_deadline + (sp_age < sp_gap ? sp_age : sp_gap) : 0))"
}

sp_patrol_by() {
    sp_patrol_at=$(($1 < sp_patrol_at ? $1 : sp_patrol_at))
}

sp_inspect() {
    eval "sp_pid=\$sp_pid_$sp_lane sp_deadline=\$sp_until_$sp_lane"
    if ! kill -0 "$sp_pid" 2>/dev/null; then
        sp_condemn lost
    elif [ "$sp_deadline" -gt "$sp_time" ]; then
        sp_patrol_by "$sp_deadline"
    elif [ "$sp_deadline" != 0 ]; then
        sp_condemn walltime
    fi
}

# CAUSE. The attempt in sp_lane is killed at the end of this tick.
sp_condemn() {
    eval "sp_killed_for=\$sp_killed_for_$sp_lane"
    [ -n "$sp_killed_for" ] || eval "sp_killed_for_$sp_lane=$1 sp_condemned=\"\$sp_condemned $sp_lane\""
}

# In the background, so that a task that is slow to die holds up nothing else.
sp_execute() {
    # shellcheck disable=SC2086
    sp_executioner $sp_condemned </dev/null >/dev/null 2>&1 &
    sp_condemned=
}

# LANE...
# shellcheck disable=SC2086  # the lists are split on purpose
sp_executioner() {
    exec 3>"$sp_tmp/events"
    set +C
    sp_roots='' sp_marks=''
    for sp_lane; do
        eval "sp_attempt=\$sp_in_$sp_lane sp_pid=\$sp_pid_$sp_lane sp_killed_for=\$sp_killed_for_$sp_lane"
        if [ "$sp_killed_for" = lost ]; then
            sp_pid=$(sed -n "s/^$sp_attempt //p" "$sp_tmp/tasks")
        else
            kill -s STOP "$sp_pid" # or it could start its task just after the search
        fi
        sp_roots="$sp_roots $sp_pid" sp_marks="$sp_marks SITEPILOT_ATTEMPT=$SITEPILOT_JOB$sp_attempt:"
    done
    sp_end_processes $$ "$sp_roots" $sp_marks
    for sp_lane; do
        eval "sp_attempt=\$sp_in_$sp_lane"
        sp_keep_tail "$sp_root/attempts/$((sp_attempt / 1000))/$sp_attempt.err"
        echo "dead $sp_lane" >&3
    done
}

sp_lane_is_dead() {
    eval "sp_killed_for=\$sp_killed_for_$1"
    sp_ended "$1" 143 "$sp_killed_for"
    [ -n "$sp_closed" ] || echo "$1" >&4
}

# Ends every process of this job but $1.
sp_sweep() {
    sp_end_processes "$1" '' "SITEPILOT_JOB=$SITEPILOT_JOB" 2>/dev/null
    [ -z "$sp_tmp" ] || rm -rf "$sp_tmp"
}

# SPARED ROOTS MARK... Sends TERM once and, after a while, KILL. It returns only when a search finds nobody.
# shellcheck disable=SC2046,SC2086
sp_end_processes() {
    sp_spared=$1 sp_family=$2 sp_kill_at=''
    shift 2
    while sp_find_family "$sp_spared" $sp_family $(sp_marked "$@"); do
        sp_clock
        if [ -z "$sp_kill_at" ]; then
            sp_kill_at=$((sp_time + sp_grace))
            kill -s TERM $sp_family
            kill -s CONT $sp_family
        elif [ "$sp_time" -lt $sp_kill_at ]; then
            sleep 0.1
        else
            kill -s KILL $sp_family
            [ "$sp_time" -lt $((sp_kill_at + sp_grace)) ] || sleep 1
        fi
    done
}

# shellcheck shell=sh disable=SC2034,SC2154  # the worker's files and its settings share their variables
# The worker: every job on every scheduler runs this, as `worker.sh SETTINGS INDEX NODE` in the run's root.
#
#   worker            claims offers (offers.sh), obeys orders (orders.sh) and writes the journal (journal.sh)
#   |- ticker         wakes it, and ends the tasks if it is killed outright
#   |- executioner    one for each round of kills (kills.sh)
#   `- setup shell    runs `setup` once, and then makes lanes (setup.sh)
#      `- lane        one for each attempt at a time (lane.sh)
#         `- task     the only fork that an attempt costs
#
# They all speak to the worker in lines on one pipe, so it waits in one place. Tasks and `setup` run in copies of this
# shell, so every name starts with `sp_`. Times are microseconds.

sp_begin() {
    sp_root=$PWD sp_path=$PATH sp_node=${3:-$(uname -n)} sp_tmp=''
    # shellcheck source=/dev/null
    . "./$1" || exit
    sp_job=$((sp_first + $2))
    sp_folder=$sp_root/jobs/$((sp_job / 1000))/$sp_job
    sp_set_clock
    sp_born=$sp_time sp_id=${SLURM_JOB_ID-}${PBS_JOBID-}
    sp_life="job $sp_job $sp_id on $sp_node, restart ${SLURM_RESTART_COUNT:-0}, since $sp_born"
    # A scheduler that took one submission twice has two jobs for this folder. Only the first may use it.
    (set -C && echo "$sp_id" >"$sp_folder/owner") 2>/dev/null || [ "$(cat "$sp_folder/owner")" = "$sp_id" ] || exit
    trap sp_signalled TERM HUP INT
    sp_record up "$sp_node" || exit
}

sp_equip() {
    sp_tmp=$(mktemp -d "${TMPDIR:-/tmp}/sitepilot.XXXXXX" 2>/dev/null || mktemp -d "$sp_folder/pipes.XXXXXX")
    case $sp_tmp in [!/]*) sp_tmp=$PWD/$sp_tmp ;; esac
    # shellcheck disable=SC2046
    (cd "${sp_tmp:?}" && mkfifo events births silence $(seq "$sp_lanes")) || sp_fault "cannot make a temporary folder"
    sp_setup_shell </dev/null &
    sp_setup_pid=$!
    export LC_ALL=C
    exec 3<>"$sp_tmp/events" 4<>"$sp_tmp/births" 5<"$sp_folder/inbox" 6<"$sp_folder/orders"
    [ -z "${BASH_VERSION-}" ] || set -m
    sp_ticker </dev/null &
    set +m -C
}

sp_work() {
    sp_made=1 sp_free='' sp_busy=0 sp_starts=0 sp_failures=0 sp_patrol_at=0 sp_idle_since='' sp_ticked=$sp_time
    sp_closed='' sp_waiting='' sp_trouble='' sp_offer_part='' sp_order_part='' sp_condemned=''
    echo 1 >&4
    sp_obey
    ! grep -qsxF -e "$sp_node" "$sp_root/avoid" || sp_wait
    while sp_take_offers; [ $sp_busy != 0 ] || sp_lingers; do
        read -r sp_event sp_lane sp_value sp_cause <&3
        sp_clock
        case $sp_event in
            end) sp_reported "$sp_lane" "$sp_value" "$sp_cause" ;;
            tick) sp_tick ;;
            born) sp_lane_is_born "$sp_lane" "$sp_value" ;;
            dead) sp_lane_is_dead "$sp_lane" ;;
        esac
    done
}

sp_lingers() {
    [ -z "$sp_closed" ] && { [ -z "$sp_idle_since" ] || [ $((sp_time - sp_idle_since)) -lt "$sp_linger" ]; }
}

sp_tick() {
    sp_discount_suspension
    sp_obey
    [ "$sp_time" -lt $sp_patrol_at ] || sp_patrol
    [ -z "$sp_condemned" ] || sp_execute
    [ -n "$sp_closed" ] || kill -0 "$sp_setup_pid" 2>/dev/null || sp_setup_has_ended
}

# Its write fails once the worker has gone, however that came about. No task may then run on unseen.
sp_ticker() {
    trap '' PIPE
    exec 3>"$sp_tmp/events" 4<>"$sp_tmp/silence"
    while echo tick >&3; do
        # shellcheck disable=SC3045  # this costs no fork
        case ${BASH_VERSION:-3.} in 3.*) sleep "$sp_tick" ;; *) read -r -t "$sp_tick" _ <&4 ;; esac
    done 2>/dev/null
    sp_sweep "$(exec sh -c 'echo $PPID')"
}

# The ends of the attempts that this cuts off are not recorded, whatever their statuses say.
# shellcheck disable=SC2317  # a trap calls it
sp_signalled() {
    trap '' TERM HUP INT
    sp_clock
    sp_record signalled
    sp_leave
}

sp_fault() {
    sp_clock
    sp_record fault "$1" || echo "sitepilot: $1" >&2
    sp_leave
}

sp_leave() {
    trap '' TERM HUP INT
    sp_sweep $$
    sp_clock
    sp_record left
    # With no shared file system the scheduler carries the results back. The journal is last: it proves the rest.
    [ -z "$sp_sealed" ] || (cd "$sp_root" && tar cf ../results.tar attempts "${sp_folder#"$sp_root/"}/journal")
    exit 0
}

sp_begin "$@"
sp_equip
sp_work
[ -z "$sp_trouble" ] || sp_fault "$sp_trouble"
sp_leave
