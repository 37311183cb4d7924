#!/bin/sh
# Installed by handoff-fs. `handoff-fs uninstall` puts the original back.
# Claims the next task or batch, or prints the current one again.
PATH="$PATH":'@BIN_DIR@'
exec handoff-fs next@KIND@ "$@"
