# shellcheck shell=sh
# ARCHER2-HPC/archer2-docs, docs/user-guide/scheduler.md: the QoS table and "Slurm error messages".
read_sbatch_request "$@"
require --partition= 'a partition is required'
require --account= 'a budget is required'
require --qos= 'a QoS is required'
require --time= 'a time limit is required'
if has_match --qos=short; then max_minutes=20; else max_minutes=1440; fi
[ "$(get_sbatch_minutes)" -le $max_minutes ] || reject QOSMaxWallDurationPerJobLimit
submit_sbatch_request "$@"
