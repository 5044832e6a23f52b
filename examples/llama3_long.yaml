# Llama-3-8B at 8,192 tokens on a TPU v3-8, from a CSV with the columns document and summary.
# It saves and stops within eight hours. Checkpoints go to a private repository on the hub, so the
# same command goes on the next day on a new machine.
# Accept Llama 3's terms on the hub, and set HF_TOKEN to a token that may write.
#
#   kerasft plan --config examples/llama3_long.yaml
#   kerasft sft --config examples/llama3_long.yaml
model: meta-llama/Meta-Llama-3-8B-Instruct
data: documents.csv
output_dir: runs/llama3
columns: {prompt: document, completion: summary}
lora_r: 16
max_length: 8192
batch_size: 1
gradient_accumulation_steps: 8
neftune_noise_alpha: 5
time_limit: 8h
push_to_hub: llama3-summaries
hub_checkpoints: true
hardware: tpu-v3-8  # For plan only: training takes the devices that it finds.
