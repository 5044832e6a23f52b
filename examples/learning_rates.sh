#!/bin/sh
# Three learning rates on the same data, and then a table and their curves in compare.html.
# If it is stopped, run it again: finished runs are passed over, and the other resumes.
#
#   sh examples/learning_rates.sh   (any more flags go to each run)
set -e
for rate in 5e-5 2e-4 1e-3; do
  kerasft sft --config examples/lora.yaml --data chats.jsonl --learning-rate "$rate" \
    --output-dir "runs/rate-$rate" "$@"
done
kerasft compare runs/rate-5e-5 runs/rate-2e-4 runs/rate-1e-3
