# shellcheck shell=sh disable=SC2034  # common.sh reads `request`
# osg-htc/user-documentation: Slurm_to_HTCondor.md and starting-project.md. The user has no default project.
request="$* $(cat submit)"
require 'should_transfer_files = YES' 'the nodes share no file system'
require '^\+ProjectName = "' 'a project is required'
require request_disk 'a disk request is required'
real "$@"
