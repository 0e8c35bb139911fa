"""The users' own modules that a mix may draw."""

import torch
from torch import nn


def bottleneck(mlp, width):
    hidden = mlp.config.hidden_size
    adapter = nn.Sequential(nn.Linear(hidden, width), nn.GELU(), nn.Linear(width, hidden))
    mlp.register_forward_hook(lambda _, inputs, out: (out[0] + adapter(out[0]), out[1]))
    return adapter


TEACHER_VOCABULARY = 263


def teacher():
    ids = torch.arange(TEACHER_VOCABULARY)
    return nn.Embedding.from_pretrained(torch.outer(ids, ids).sin())


def staircase(progress):
    return 0.5 ** int(3 * progress)
