"""Training steps to compile for GPUs, and the products that each model needs."""

from typing import NamedTuple

from kerasft.modeling.settings import DeltaNetSettings
from kerasft.planning import hardware
from tests import shapes


class Case(NamedTuple):
    model: str
    gpu: str
    devices: int
    batch_size: int
    length: int
    # Any other flags, as on the command line. With `encoder_length` and `steps` for the shape.
    flags: dict = {}  # noqa: RUF012 (it is never written to)

    def __str__(self):
        return "-".join(map(str, [*self[:-1], *(f"{k}={v}" for k, v in self.flags.items())]))

    @property
    def is_fused(self):
        """cuDNN has no score cap or dropout of ours, and heads of 256 only on Hopper."""
        is_too_wide = self.model.startswith("Gemma") and not self.gpu.startswith("h")
        is_plain = self.model in ("Gemma-2-2B", "Flan-T5-XL") or "dtype" in self.flags
        return not (self.gpu == "t4" or is_too_wide or is_plain)

    def planned(self):
        target = hardware.named(self.gpu, self.devices, None)
        flags = {"batch_size": self.batch_size} | self.flags
        return shapes.planned(self.model, target, self.length, **flags)


LORA = {"lora_r": 16}
INT8, NF4 = LORA | {"load_in_8bit": True}, LORA | {"load_in_4bit": True}
ALL_IN_8BIT = {"train_in_8bit": True, "optimizer": "adamw_8bit"}
RECOMPUTE = {"gradient_checkpointing": True}
IN_CI = [
    Case("Llama-3-8B", "h100", 1, 2, 4096, LORA),
    Case("Llama-2-7B", "h100", 8, 1, 4096),
    Case("Mixtral-8x7B", "h100", 2, 4, 4096, NF4),
    Case("Gemma-2-2B", "h100", 1, 1, 8192, LORA),
]
CASES = [
    *IN_CI,
    Case("Llama-3-8B", "h100", 1, 2, 2048, LORA | RECOMPUTE),
    Case("Llama-3-8B", "h100", 1, 2, 2048, NF4 | RECOMPUTE),
    Case("Llama-3-8B", "h100", 1, 1, 65536, LORA),
    Case("Llama-3-8B", "h100", 1, 1, 262144, LORA),
    Case("Llama-3-8B", "h100", 1, 2, 4096, ALL_IN_8BIT | {"steps": 2}),
    Case("Gemma-7B", "a100-40gb", 4, 4, 4096, ALL_IN_8BIT),
    Case("Llama-3-8B", "h100", 8, 1, 131072, LORA | {"mesh": "sequence=8"}),
    Case("Llama-3-8B", "h100", 8, 16, 4096, {"mesh": "fsdp=8"}),
    Case("Llama-3-8B", "h100", 8, 8, 4096, {"mesh": "fsdp=2,tensor=4", "steps": 4}),
    Case("Llama-3-8B", "h100", 4, 8, 4096, LORA | {"mesh": "data=4", "loss_type": "dpo"}),
    Case("Llama-3-70B", "h100", 8, 8, 2048, LORA | {"mesh": "fsdp=8"}),
    Case("Llama-3.2-1B", "h100", 1, 8, 2048),
    Case("Llama-3.2-1B", "h100", 1, 4, 2048, {"optimizer": "adamw_8bit", "steps": 2}),
    Case("Gemma-3-4B", "h100", 1, 1, 16384, LORA),
    Case("Gemma-3-4B", "h100", 4, 4, 4096, {"mesh": "fsdp=4"}),
    Case("Qwen3-30B-A3B", "h100", 8, 8, 8192, {"lora_r": 4, "mesh": "fsdp=8"}),
    Case("Flan-T5-XL", "h100", 1, 8, 512, LORA | {"encoder_length": 2048}),
    Case("Llama-3-8B", "a100-40gb", 1, 4, 2048, INT8),
    Case("Llama-2-7B", "a100-80gb", 8, 4, 8192, {"mesh": "fsdp=2,tensor=2,sequence=2"}),
    Case("Mistral-7B", "a100-80gb", 1, 1, 32768, LORA),
    Case("Gemma-7B", "a100-40gb", 2, 2, 4096, INT8),
    Case("Phi-3-mini", "a100-80gb", 2, 4, 4096, {"mesh": "tensor=2"}),
    Case("Falcon-7B", "a100-40gb", 1, 2, 2048, LORA),
    Case("Qwen3-4B", "a100-40gb", 1, 2, 4096, NF4 | {"loss_type": "dpo"}),
    Case("Mixtral-8x7B", "a100-80gb", 8, 8, 4096, LORA | {"mesh": "fsdp=4,tensor=2"}),
    Case("Llama-3-8B", "t4", 1, 1, 2048, NF4),
    Case("Qwen3-4B", "t4", 2, 4, 2048, LORA),
    Case("SmolLM2-135M", "t4", 1, 8, 2048),
    Case("GPT-2", "t4", 1, 8, 1024),
    Case("T5-small", "t4", 1, 8, 256, {"encoder_length": 2048}),
    Case("Qwen3-4B", "l4", 1, 4, 2048, LORA),
    Case("Llama-3-8B", "l40s", 2, 4, 4096, LORA),
    Case("Llama-3-8B", "rtx-4090", 1, 1, 4096, NF4),
    Case("Llama-3-8B", "h200", 2, 2, 8192),
    Case("Llama-3-8B", "b200", 1, 4, 8192, LORA),
    Case("Llama-2-7B", "h100", 8, 1, 4096, {"mesh": "sequence=8"}),
    Case("Mixtral-8x7B", "h200", 8, 8, 4096, {"mesh": "fsdp=8"}),
    Case("Llama-3.2-1B", "t4", 1, 2, 2048, LORA | {"dtype": "bfloat16"}),
    Case("Llama-3-70B", "a100-40gb", 2, 2, 2048, NF4 | {"mesh": "fsdp=2"}),
    Case("Llama-3.2-1B", "a100-40gb", 1, 4, 2048, LORA | {"dtype": "float32"}),
    Case("Llama-3.2-1B", "h100", 1, 1, 131072, LORA),
    Case("Qwen3-4B", "h100", 4, 4, 16384),
    Case("Mistral-7B", "l40s", 4, 8, 2048, INT8 | {"mesh": "fsdp=4", "loss_type": "kto"}),
    Case("Phi-3-mini", "t4", 1, 2, 4096, NF4),
    Case("Qwen3.5-9B", "h100", 1, 2, 4096, LORA),
    Case("Qwen3.5-0.8B", "h100", 1, 1, 32768, RECOMPUTE),
    Case("Qwen3.5-35B-A3B", "h100", 8, 8, 8192, {"lora_r": 4, "mesh": "fsdp=8"}),
    Case("Gemma-4-E2B", "h100", 1, 2, 4096, LORA),
    Case("gpt-oss-20b", "h100", 1, 2, 4096, LORA),
    Case("LFM2-1.2B", "h100", 1, 8, 2048),
    Case("Ministral-3-8B", "h100", 1, 2, 4096, LORA),
    Case("OLMo-3-7B", "h100", 1, 1, 8192, LORA),
    Case("Granite-3.3-2B", "h100", 1, 4, 4096, LORA),
    Case("Moonlight-16B", "h100", 1, 2, 4096, LORA),
    Case("GLM-4.5-Air", "h100", 8, 8, 4096, {"lora_r": 4, "mesh": "fsdp=8"}),
    Case("Nemotron-H-8B", "h100", 1, 2, 4096, LORA),
]


def needed_operations(plan, settings):
    """All the devices' for one step, with recomputation and without padding."""
    work, spec = plan.work, plan.work.spec
    rows, passes = work.batch_size * work.accumulation_steps, 3 - plan.split.keep_products
    # KTO first scores the whole step.
    before = settings.loss_type == "kto"
    passes += before
    total = work.head.size * work.length * (2 + before + work.head.trains)
    for tensor in work.blocks:
        if len(tensor.shape) > 2:
            tokens = work.encoder_length if tensor.path.reads_encoder else work.length
            # What experts compute is never kept.
            uses = (3 if tensor.path.experts else passes) + tensor.trains
            total += tensor.size * tensor.path.active_share * tokens * uses
    scores = 0
    for number, window in enumerate(spec.windows or [0] * spec.depth):
        own, seen = spec.of_block(number), min(window or work.length, work.length)
        if mixer := own.mixers.get(number):
            # A recurrence is computed once more, and its backward pass is two of it.
            total += _in_chunks(mixer) * work.length * (passes + 2)
        elif own.has_mixer:
            scores += seen * (work.length - seen / 2) * own.heads * own.head_dim
    if spec.encoder:
        pairs = spec.encoder.depth * work.encoder_length + spec.depth * work.length
        scores += work.encoder_length * pairs * spec.heads * spec.head_dim
    # Two products in each forward pass, and five in the backward.
    return 2 * rows * (total + scores * (2 * (passes - 1) + 5))


def _in_chunks(mixer):
    """A recurrent mixer's multiplications for each token: with the state, and in a chunk of 64."""
    if not (s := getattr(mixer, "sizes", None)):
        return 0
    times = 1 + isinstance(mixer, DeltaNetSettings)
    return s.heads * (
        (1 + times) * s.key_dim * s.value_dim + times * 64 * (s.key_dim + s.value_dim)
    )
