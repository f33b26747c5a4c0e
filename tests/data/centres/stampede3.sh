# shellcheck shell=sh
# TACC/TACC-Docs, docs/hpc/3stampede/running.md, tables 8 and 9.
read_sbatch_request "$@"
require --time= 'a time limit is required'
require --nodes= 'a node count is required'
require --ntasks 'a task count is required'
forbid '--gres|--gpus-per-task' 'GPU options are not supported'
forbid --mem '--mem is not available'
[ "$(get_sbatch_minutes)" -le 2880 ] || reject 'the time limit is above 48 hours'
submit_sbatch_request "$@"
