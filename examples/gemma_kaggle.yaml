# Gemma 7B in 8 bits on a Kaggle TPU. The adapter goes to a private repository on the hub.
# Accept Gemma's terms on the hub, and set HF_TOKEN to a token that may write.
#
#   kerasft plan --config examples/gemma_kaggle.yaml
#   kerasft sft --config examples/gemma_kaggle.yaml
model: google/gemma-7b-it
data: chats.jsonl
output_dir: runs/gemma
eval_fraction: 0.05
load_in_8bit: true
lora_r: 16
max_length: 2048
batch_size: 8
push_to_hub: gemma-7b-tuned
hardware: tpu-v5e-8  # For plan only: training takes the devices that it finds.
