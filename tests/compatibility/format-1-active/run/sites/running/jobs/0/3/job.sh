#!/bin/sh
index=${SITEPILOT_INDEX:-0} node=
export SITEPILOT_JOB="spqq2rpp-3:$index:"
cd /SAMPLE/run/sites/running || { echo "sitepilot: $(uname -n) cannot see the work directory" >&2; exit 1; }
exec "$(command -v bash || echo sh)" worker.sh jobs/0/3/settings "$index" "$node"
