#!/bin/sh
# Installed by handoff-fs. `handoff-fs uninstall` puts the original back.
# The launcher runs this as handoffd.bb, in the foreground, with the project root.
PATH="$PATH":'@BIN_DIR@'
exec handoff-fs -C "${1:-.}" mount --foreground --fuse-optional
