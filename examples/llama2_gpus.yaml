# All the weights of Llama-2-7B on eight GPUs, from an Arrow file with a column of messages.
# One process drives every GPU, so there is no launcher.
# Accept Llama 2's terms on the hub, and set HF_TOKEN.
#
#   kerasft plan --config examples/llama2_gpus.yaml
#   kerasft sft --config examples/llama2_gpus.yaml
model: meta-llama/Llama-2-7b-chat-hf
data: chats.arrow
output_dir: runs/llama2
eval_fraction: 0.02
max_length: 4096
batch_size: 8
epochs: 2
hardware: a100-40gb  # These two are for plan only: training takes the devices that it finds.
devices: 8
