# shellcheck shell=sh disable=SC2034,SC2154  # follows strict.sh, whose variables it shares
# Runs a command in Apptainer or Singularity. The first argument names the function to call, on the node and again inside.

sp_stale_lock_seconds=120

# IMAGE CACHE_NAME HAS_GPUS BIND_PATHS ARGUMENT... With a CACHE_NAME, IMAGE is a URL. BIND_PATHS has one on each line.
sp_start_container() {
    sp_image=$1 sp_cache_name=$2 sp_has_gpus=$3 sp_bind_paths=$4
    shift 4
    sp_runtime=$(command -v apptainer || command -v singularity) ||
        { echo 'neither apptainer nor singularity is on PATH: load one in the setup key' >&2 && exit 127; }
    if [ -n "$sp_cache_name" ]; then
        sp_url=$sp_image sp_image=$SITEPILOT_ROOT_PATH/images/$sp_cache_name
        sp_pull_image_once || exit
    fi
    sp_gpu_option=${sp_has_gpus:+--nv}
    [ ! -e /dev/kfd ] || sp_gpu_option=${sp_has_gpus:+--rocm}
    set -- --pwd "$PWD" "$sp_image" /bin/sh "$0" sp_run_in_container "$@"
    sp_bind_paths=$(printf '%s\n' "$SITEPILOT_ROOT_PATH" "${SITEPILOT_SLOT_PATH%/*}" "$TMPDIR" "$PWD" "$sp_bind_paths" | sort -ru)
    while IFS='' read -r sp_path; do
        case $sp_path in
            '') ;;
            *[,:]*) set -- --mount "type=bind,\"source=$sp_path\",\"destination=$sp_path\"" "$@" ;; # Singularity 3.9 or later
            *) set -- --bind "$sp_path" "$@" ;;
        esac
    done <<END
$sp_bind_paths
END
    # shellcheck disable=SC2086
    exec "$sp_runtime" --silent exec $sp_gpu_option "$@"
}

# Pulls sp_url to sp_image, or waits for the attempt that holds the lock. A second pull after a stale lock is harmless.
sp_pull_image_once() {
    mkdir -p "${sp_image%/*}" || return
    sp_heartbeat='' sp_unchanged_seconds=0
    until true 2>/dev/null <"$sp_image"; do
        if [ $sp_unchanged_seconds -ge $sp_stale_lock_seconds ] || (set -C && : >"$sp_image.lock") 2>/dev/null; then
            sp_pull_image
            return
        fi
        sleep 1
        sp_previous_heartbeat=$sp_heartbeat sp_heartbeat=$(cat "$sp_image.lock" 2>/dev/null)
        [ "$sp_heartbeat" = "$sp_previous_heartbeat" ] || sp_unchanged_seconds=0
        sp_unchanged_seconds=$((sp_unchanged_seconds + 1))
    done
}

sp_pull_image() {
    (while date >"$sp_image.lock"; do sleep 2; done) >/dev/null 2>&1 &
    sp_partial_image=$sp_image.$(uname -n).$$
    [ -e "$sp_image" ] ||
        { "$sp_runtime" --silent pull --disable-cache "$sp_partial_image" "$sp_url" >&2 && mv "$sp_partial_image" "$sp_image"; }
    sp_exit_status=$?
    kill $!
    wait $! 2>/dev/null
    rm -f "$sp_partial_image" "$sp_image.lock"
    return $sp_exit_status
}

# IS_STRICT COMMAND WRAPPED_COMMAND. Uses the image's bash if it has one.
sp_run_in_container() {
    [ -n "${BASH_VERSION-}" ] || ! command -v bash >/dev/null || exec bash "$0" sp_run_in_container "$@"
    sp_is_strict=$1 sp_command=$2 sp_wrapped_command=$3 sp_new_shell_command=/bin/sh sp_newline='
'
    sp_temporary_directory=${SITEPILOT_SLOT_PATH%/*} sp_slot=${SITEPILOT_SLOT_PATH##*/}
    sp_initialize_strict_shell
    sp_apply_strict_shell
    echo >"$SITEPILOT_SLOT_PATH.started" || exit
    sp_shell=/bin/sh
    [ -z "${BASH_VERSION-}" ] || ! command -v bash >/dev/null || sp_shell=bash
    exec "$sp_shell" -c "$sp_strict_prefix$sp_command"
}

"$@"
