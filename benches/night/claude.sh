#!/bin/bash
# Stands in for Claude Code: it reports as that does, and has agent.sh do the task. $NIGHT/model/ is the model's side.
set -u
if read -r reset <"$NIGHT/model/limit" && ((EPOCHSECONDS < reset)); then
    echo "{\"type\": \"rate_limit_event\", \"rate_limit_info\": {\"status\": \"rejected\", \"resetsAt\": $reset}}"
    echo '{"type": "result", "is_error": true, "api_error_status": 429, "result": "You have hit your limit"}'
    exit 1
fi
# A random count lets the oracle match each bill with its stamp.
tokens=$((SRANDOM % 1000000 + 1))
usage="\"usage\": {\"input_tokens\": $tokens, \"output_tokens\": 10}"
echo "$SWARMFORGE_ROLE $tokens" >>"$NIGHT/model/bills"
echo "{\"type\": \"assistant\", \"message\": {\"id\": \"1\", \"content\": [], $usage}}"
night-agent || exit
echo "{\"type\": \"result\", \"total_cost_usd\": 0.01, $usage}"
