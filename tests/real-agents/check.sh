#!/bin/bash
# Tries handoff-fs with the real agent programs, freshly installed from npm, against a scripted model.
# They run with no network but loopback, an empty home and dummy keys. This needs root, and Node.js 22 or later.
#
#   tests/real-agents/check.sh [PROGRAM...]
#
# It uses the tmux that is first on PATH. AGENTS_DIR keeps the install for another run.
set -euo pipefail
cd "$(dirname "$0")/../.."

cargo build --release --locked
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
agents=${AGENTS_DIR:-$scratch}
if [ ! -d "$agents/node_modules" ]; then
    npm install --prefix "$agents" @anthropic-ai/claude-code @openai/codex @google/gemini-cli @github/copilot
fi
path=$PWD/target/release:$agents/node_modules/.bin:$(dirname "$(command -v tmux)"):$(dirname "$(command -v node)")
unshare --net env -i "PATH=$path:/usr/sbin:/usr/bin:/sbin:/bin" \
    sh -c 'ip link set lo up && exec python3 -B tests/real-agents/trials.py "$@"' sh "$@"
