"""Generates text with GPT-2 split across the ranks, and checks it against the whole model.

    pip install transformers
    ccl run -n 2 examples/generate_tensor_parallel.py "Once upon a time"

Each rank keeps some of every layer's attention heads and hidden units, and some of the output
layer's vocabulary. So a token costs two all_reduces for each layer, and one all_gather.
"""

import argparse
import sys

import torch
import torch.distributed as dist
from torch import nn
from transformers import AutoTokenizer, GPT2LMHeadModel

MODEL = "distilbert/distilgpt2"


class SumOfRanks(nn.Module):
    """A projection whose input is spread over the ranks. Each multiplies its own rows."""

    def __init__(self, layer, rows, group):
        super().__init__()
        self.weight, self.bias, self.group = layer.weight[rows], layer.bias, group

    def forward(self, x):
        y = x @ self.weight
        dist.all_reduce(y, group=self.group)
        return y + self.bias


class SplitVocabulary(nn.Module):
    """The output layer. Each rank scores an equal share of the tokens, the last one padded."""

    def __init__(self, layer, group):
        super().__init__()
        self.n_tokens, self.group = layer.out_features, group
        padded = nn.functional.pad(layer.weight, (0, 0, 0, -self.n_tokens % group.size()))
        self.weight = padded.chunk(group.size())[group.rank()].clone()

    def forward(self, x):
        mine = nn.functional.linear(x, self.weight).movedim(-1, 0).contiguous()
        scores = mine.new_empty(self.group.size() * len(mine), *mine.shape[1:])
        dist.all_gather_single(scores, mine, self.group)
        return scores[: self.n_tokens].movedim(0, -1)


def keep_columns(layer, columns):
    layer.weight, layer.bias = (
        nn.Parameter(layer.weight[:, columns]),
        nn.Parameter(layer.bias[columns]),
    )
    layer.nf = len(columns)


@torch.no_grad()
def split(model, group):
    """Cut the model down, in place, to this rank's share."""
    width, n_heads = model.config.n_embd, model.config.n_head
    if group.size() > n_heads:
        sys.exit(f"the model has {n_heads} heads, so use at most {n_heads} ranks")

    def share(indices):
        return indices.tensor_split(group.size())[group.rank()].flatten()

    heads = share(torch.arange(width).view(n_heads, -1))
    for block in model.transformer.h:
        attention, mlp = block.attn, block.mlp
        keep_columns(attention.c_attn, torch.cat([heads, heads + width, heads + 2 * width]))
        attention.split_size = len(heads)  # Of each of query, key and value.
        attention.c_proj = SumOfRanks(attention.c_proj, heads, group)
        units = share(torch.arange(mlp.c_fc.nf))
        keep_columns(mlp.c_fc, units)
        mlp.c_proj = SumOfRanks(mlp.c_proj, units, group)
    model.lm_head = SplitVocabulary(model.lm_head, group)
    return model


def generate(model, prompt, n_new):
    """The prompt's tokens and `n_new` more: each the likeliest that repeats no pair."""
    tokens = torch.tensor([prompt])
    return model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        min_new_tokens=n_new,
        max_new_tokens=n_new,
        do_sample=False,
        no_repeat_ngram_size=2,
        pad_token_id=model.config.eos_token_id,
    )[0].tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompt", nargs="?", default="Once upon a time, in a small village,")
    parser.add_argument("--tokens", type=int, default=30, help="how many to generate")
    parser.add_argument("--model", default=MODEL, help="a GPT-2 on the hub, or in a folder")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = GPT2LMHeadModel.from_pretrained(args.model).eval()
    prompt = tokenizer.encode(args.prompt) or [tokenizer.bos_token_id]
    if not 0 < args.tokens <= (room := model.config.n_positions - len(prompt)):
        parser.error(f"--tokens={args.tokens}: after this prompt there is room for {max(0, room)}")

    dist.init_process_group("ccl")
    expected = generate(model, prompt, args.tokens) if dist.get_rank() == 0 else None
    tokens = generate(split(model, dist.group.WORLD), prompt, args.tokens)
    if dist.get_rank() == 0:
        print(tokenizer.decode(tokens))
        if tokens != expected:
            sys.exit(f"the whole model gives: {tokenizer.decode(expected)}")
        print(
            f"{dist.get_world_size()} ranks gave the same {args.tokens} tokens as the whole model"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
