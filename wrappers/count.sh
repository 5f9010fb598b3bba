#!/bin/bash
# A program that does not use slurm-miso. It prints its progress, and on SIGUSR1 it saves and exits with 75.
total=${1:-200}
state=count-${SLURM_MISO_RUN_ID:-local}.txt
step=$(cat "$state" 2>/dev/null || echo 0)
trap 'stop=1' USR1
while [ "$step" -lt "$total" ]; do
    sleep 0.05
    step=$((step + 1))
    printf 'step %d of %d\r' "$step" "$total" >&2
    if [ -n "$stop" ]; then
        echo "$step" >"$state.new" && mv "$state.new" "$state"
        exit 75
    fi
done
rm -f "$state"
echo "counted to $step"
