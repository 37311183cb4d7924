#!/bin/sh
# Installed by handoff-fs. `handoff-fs uninstall` puts the original back.
# The launcher runs this as handoffd.bb, in the foreground, with the project root.
PATH="$PATH":'@BIN_DIR@'

# A task board has come since the install. Its approvals live in the original, which must do the delivering.
if handoff-fs -C "${1:-.}" status --json | grep -q '"delivery":"handoffd"'; then
    handoff-fs -C "${1:-.}" mount --fuse-optional
    exec "$0.before-handoff-fs" "$@"
fi
exec handoff-fs -C "${1:-.}" mount --foreground --fuse-optional
