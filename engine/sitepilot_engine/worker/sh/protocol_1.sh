# shellcheck shell=sh disable=SC2154  # protocol.py defines sp_shard_size
# Runs on a login node, in the run's root. See protocol_1.py.

# HAS_WORKER_EXITED ATTEMPT_ID...
# A protocol 1 claim has no terminator: any content other than "withdrawn" means that the worker may have started the
# attempt. Once the worker has exited, a claim that is empty, or that cannot be created, counts as revoked.
sp_revoke_protocol_1_assignments() (
    has_worker_exited=$1
    shift
    set -C
    for attempt_id; do
        claim_path=attempts/$((attempt_id / sp_shard_size))/$attempt_id.claim result=claimed first_line=
        [ -d "${claim_path%/*}" ] || mkdir -p "${claim_path%/*}"
        { result=revoked && echo withdrawn; } >"$claim_path" || read -r first_line <"$claim_path"
        case $has_worker_exited:$first_line in
            *:withdrawn) result=revoked ;;
            1:) [ -s "$claim_path" ] || result=revoked ;; # the read may have failed
        esac
        echo "$result $attempt_id"
    done 2>/dev/null
)
