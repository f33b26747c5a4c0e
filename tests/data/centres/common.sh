# shellcheck shell=sh
# Precedes each centre's filter, which wraps its submit program. `real` runs the test server's program.

# Each adapter recognizes a part of this message.
reject() { echo "sbatch: error: ERROR: rejected by the site: $1" >&2 && exit 32; }
has_match() { printf '%s\n' "$request" | grep -Eq -e "$1"; }
require() { has_match "$1" || reject "$2"; }
forbid() { ! has_match "$1" || reject "$2"; }

read_sbatch_request() { script=$(cat) && request="$* $script"; }
submit_sbatch_request() { printf '%s\n' "$script" | real "$@"; }
get_sbatch_minutes() { echo "$request" | sed -n 's/.*--time=\([0-9]*\).*/\1/p'; }

get_qsub_minutes() { echo "$request" | sed 's/.*walltime=\([0-9]*\):\([0-9]*\).*/\1 \2/' | awk '{ print $1 * 60 + $2 }'; }

# Drops the queue and the resources that only the centre's server defines.
submit_qsub_request() {
    for argument; do
        shift
        case $argument in
            main | preemptable) argument=workq ;;
            filesystems=*) argument=place=scatter ;;
        esac
        set -- "$@" "$argument"
    done
    real "$@"
}
