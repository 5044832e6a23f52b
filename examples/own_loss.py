"""A preference loss of your own: SLiC's hinge, in place of DPO's logistic curve."""

import kerasft  # isort: skip (it selects Keras's backend)
import jax


class Hinge(kerasft.losses.PairLoss):
    def per_pair(self, chosen, rejected):
        return jax.nn.relu(1 - (self.reward(chosen) - self.reward(rejected)))


model = kerasft.CausalLM.from_preset("hf://HuggingFaceTB/SmolLM2-135M-Instruct")
model.enable_lora(rank=8)
data = kerasft.load_dataset("preferences.jsonl", model.tokenizer)
model.compile(kerasft.optimizers.AdamW(1e-4), loss=Hinge(beta=0.1))
margins = model.fit(data, epochs=2).history["rewards/margins"]
print(f"The chosen replies lead by {margins[-1]:.3f}.")
