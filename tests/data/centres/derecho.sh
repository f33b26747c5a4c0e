# shellcheck shell=sh disable=SC2034  # common.sh reads `request`
# NCAR/HPC-Docs, docs/pbs/job-scripts/index.md and docs/pbs/charging.md.
request=$*
require '-q main' 'a queue is required'
require '-A ' 'a project is required'
require walltime= 'a walltime is required'
[ "$(get_qsub_minutes)" -le 720 ] || reject 'the walltime is above 12 hours'
submit_qsub_request "$@"
