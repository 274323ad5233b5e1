"""A small vision-language-action model with random weights, under all three component policies.

    python examples/robot_policy.py OUT
    qregistry export examples/robot_policy.py:make -q mixed_nvfp4 -o OUT

Its submodules have the usual names, so the shipped policies find them.
"""

import sys
from pathlib import Path

import torch
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.embeddings import TimestepEmbedding, get_timestep_embedding
from torch import nn
from transformers import Qwen3Config, Qwen3Model, SiglipVisionConfig, SiglipVisionModel

from qregistry import components
from qregistry_torch.export import export

WIDTH, STATE, ACTION, HORIZON, STEPS, BUCKETS = 64, 8, 7, 8, 4, 1000


class Blocks(nn.Module):
    def __init__(self, count, context=None):
        super().__init__()
        options = {"cross_attention_dim": context, "activation_fn": "gelu-approximate"}
        self.transformer_blocks = nn.ModuleList(
            BasicTransformerBlock(WIDTH, 2, WIDTH // 2, **options) for _ in range(count)
        )

    def forward(self, hidden_states, context=None):
        for block in self.transformer_blocks:
            hidden_states = block(hidden_states, encoder_hidden_states=context)
        return hidden_states


class CrossKV(nn.ModuleList):
    """The keys and values of every cross-attention, side by side."""

    def forward(self, context):
        return torch.cat([projection(context) for projection in self], -1)


class Pick(nn.Module):
    """Takes the place of a projection that `CrossKV` has already made."""

    def __init__(self, index):
        super().__init__()
        self.columns = slice(index * WIDTH, (index + 1) * WIDTH)

    def forward(self, context):
        return context[..., self.columns]


class RobotPolicy(nn.Module):
    def __init__(self, depth):
        super().__init__()
        sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": 2}
        sizes["num_hidden_layers"] = depth
        self.vit = SiglipVisionModel(
            SiglipVisionConfig(**sizes, image_size=32, patch_size=8, vision_use_head=False)
        )
        self.embed_tokens = nn.Embedding(100, WIDTH)
        self.llm = Qwen3Model(
            Qwen3Config(**sizes, num_key_value_heads=1, head_dim=32, vocab_size=1)
        )
        self.vl_self_attention = Blocks(1)
        self.state_encoder = nn.Linear(STATE, WIDTH)
        self.action_encoder = nn.Linear(ACTION, WIDTH)
        self.time_embedding = TimestepEmbedding(WIDTH, WIDTH)
        self.dit = Blocks(depth, context=WIDTH)
        self.action_decoder = nn.Linear(WIDTH, ACTION)
        self.dit_cross_kv = self.constants = None

    def forward(self, pixel_values, input_ids, state):
        image = self.vit(pixel_values).last_hidden_state
        tokens = torch.cat([image, self.embed_tokens(input_ids)], 1)
        context = self.vl_self_attention(self.llm(inputs_embeds=tokens).last_hidden_state)
        if self.dit_cross_kv is not None:
            context = self.dit_cross_kv(context)
        constants = self.constants or self.action_head_constants()
        state = self.state_encoder(state)
        actions = torch.randn(len(state), HORIZON, ACTION).to(state)
        for time in constants["action_time_embeddings"].to(state):
            hidden = self.dit(torch.cat([state, self.action_encoder(actions) + time], 1), context)
            actions = actions + self.action_decoder(hidden[:, -HORIZON:]) / STEPS
        return actions

    # The optimized execution profile calls these two.

    def action_head_constants(self):
        timesteps = torch.tensor([int(i / STEPS * BUCKETS) for i in range(STEPS)])
        waves = get_timestep_embedding(timesteps, WIDTH).to(self.embed_tokens.weight)
        return {"timesteps": timesteps, "action_time_embeddings": self.time_embedding(waves)}

    def split_action_head(self, constants):
        """Take all that is the same at every step out of the loop."""
        self.constants, self.dit_cross_kv = constants, CrossKV()
        for block in self.dit.transformer_blocks:
            for name in ("to_k", "to_v"):
                self.dit_cross_kv.append(getattr(block.attn2, name))
                setattr(block.attn2, name, Pick(len(self.dit_cross_kv) - 1))


def make(depth=2):
    """The factory: the model, and samples of its inputs."""
    torch.manual_seed(0)
    samples = [
        {
            "pixel_values": torch.randn(1, 3, 32, 32),
            "input_ids": torch.randint(100, (1, 6 + index)),
            "state": torch.randn(1, 1, STATE),
        }
        for index in range(10)
    ]
    return RobotPolicy(depth).eval(), samples


def main(output):
    for policy in ("none", "fp8", "mixed_nvfp4"):
        export(*make(), output / policy, policy, execution_profile="optimized", dataset="random")
        bundle = components.Bundle.open(output / policy)
        print(components.format_quantization_summary(bundle.metadata))
        for name, cosine, _ in components.verify(bundle, make()[0]):
            print(f"    {name:28}{cosine:.6f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
