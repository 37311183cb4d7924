#!/bin/sh
# Installed by handoff-fs. `handoff-fs uninstall` puts the original back.
# Completes the current task or batch.
PATH="$PATH":'@BIN_DIR@'
exec handoff-fs "done"@KIND@@NEXT@ "$@"
