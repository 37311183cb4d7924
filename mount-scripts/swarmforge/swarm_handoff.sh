#!/bin/sh
# Installed by handoff-fs. `handoff-fs uninstall` puts the original back.
# Sends the draft in the given file, and removes the file.
PATH="$PATH":'@BIN_DIR@'
exec handoff-fs send "$@"
