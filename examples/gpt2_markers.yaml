# GPT-2 on a JSON file of {"prompt": ..., "response": ...}, with markers of your own around a prompt.
#
#   kerasft inspect --config examples/gpt2_markers.yaml
#   kerasft sft --config examples/gpt2_markers.yaml
model: openai-community/gpt2
data: pairs.json
output_dir: runs/gpt2
chat_template: examples/gpt2_markers.jinja
add_tokens: ["<|input|>", "<|response|>"]
batch_size: 2
gradient_accumulation_steps: 8
dtype: bfloat16
learning_rate: 1e-4
