# shellcheck shell=sh disable=SC2034  # common.sh reads `request`
# argonne-lcf/user-guides: docs/running-jobs/index.md, example-job-scripts.md and docs/polaris/running-jobs/index.md.
request=$*
require '-A ' 'a project is required'
require walltime= 'a walltime is required'
require filesystems= 'the file systems are required'
forbid '-J 0-([2-9][0-9]|[0-9]{3})' 'the array is above the limit of 20 jobs'
[ "$(get_qsub_minutes)" -ge 5 ] || reject 'the walltime is below 5 minutes'
[ "$(get_qsub_minutes)" -le 4320 ] || reject 'the walltime is above 72 hours'
submit_qsub_request "$@"
