#!/bin/sh
index=${SITEPILOT_INDEX:-0} node=
export SITEPILOT_JOB="spqu5y6f-1:$index:"
cd /SAMPLE/run/sites/here || { echo "sitepilot: $(uname -n) cannot see the work directory" >&2; exit 1; }
exec "$(command -v bash || echo sh)" worker.sh jobs/0/1/settings "$index" "$node"
