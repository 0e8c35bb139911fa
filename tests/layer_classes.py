"""Classes for `model.layers`: some that equal the built-in parts, and some that fit few layouts."""

import torch
import torch.nn.functional as F
from torch import nn


class SwiGLU(nn.Module):
    def __init__(self, context):
        super().__init__()
        width = context.model.ffn_hidden_size
        self.linear_fc1 = context.column_linear(context.size, 2 * width, blocks=2)
        self.linear_fc2 = context.row_linear(width, context.size)

    def forward(self, hidden):
        gate, values = self.linear_fc1(hidden).chunk(2, -1)
        return self.linear_fc2(F.silu(gate) * values)


class RootMeanSquare(nn.Module):
    def __init__(self, context):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(context.size)), context.model.norm_epsilon

    def forward(self, values):
        return values * (values.square().mean(-1, keepdim=True) + self.eps).rsqrt() * self.weight


class Softmax(nn.Module):
    def __init__(self, context):
        super().__init__()
        self.window = context.model.sliding_window

    def forward(self, query, key, value):
        visible = torch.ones(query.size(2), key.size(2), dtype=torch.bool, device=key.device).tril()
        if self.window:
            visible = visible.triu(1 - self.window)
        return F.scaled_dot_product_attention(query, key, value, visible)


class GroupedQueries(nn.Module):
    def __init__(self, context):
        super().__init__()
        model, self.core = context.model, Softmax(context)
        self.size, self.copies = (
            model.kv_channels,
            model.num_attention_heads // model.num_query_groups,
        )
        rows = (self.copies + 2) * self.size * model.num_query_groups
        self.linear_qkv = context.column_linear(context.size, rows)
        self.linear_proj = context.row_linear(self.size * model.num_attention_heads, context.size)

    def forward(self, hidden, rotate):
        groups = self.linear_qkv(hidden).unflatten(-1, (-1, self.copies + 2, self.size))
        query, key, value = (
            each.expand(-1, -1, -1, self.copies, -1).flatten(2, 3).transpose(1, 2)
            for each in groups.split([self.copies, 1, 1], 3)
        )
        context = self.core(rotate(query), rotate(key), value)
        return self.linear_proj(context.transpose(1, 2).flatten(2))


class GatedOutput(nn.Module):
    """It has weights of its own inside its split layers, outside them, and at random."""

    def __init__(self, context):
        super().__init__()
        self.up = context.column_linear(context.size, context.model.ffn_hidden_size, bias=True)
        self.down = context.row_linear(context.model.ffn_hidden_size, context.size, bias=True)
        self.sharpness = nn.Parameter(torch.tensor([1.5]))
        self.gate = nn.Linear(context.size, context.size)

    def forward(self, hidden):
        return self.down((self.sharpness * self.up(hidden)).tanh()) * self.gate(hidden).sigmoid()


class Unsplit(nn.Sequential):
    def __init__(self, context):
        size = context.size
        super().__init__(nn.Linear(size, 2 * size), nn.GELU(), nn.Linear(2 * size, size))


class DynamicTanh(nn.Module):
    def __init__(self, context):
        super().__init__()
        self.alpha = nn.Parameter(torch.full((1,), 4.0))
        self.weight = nn.Parameter(1 + 0.1 * torch.randn(context.size))

    def forward(self, values):
        return (self.alpha * values).tanh() * self.weight


class Temperatures(Softmax):
    def __init__(self, context):
        super().__init__(context)
        self.heads = slice(context.heads.start, context.heads.stop)
        self.temperatures = nn.Parameter(1 + torch.rand(context.model.num_attention_heads, 1, 1))

    def forward(self, query, key, value):
        return super().forward(query * self.temperatures[self.heads], key, value)


class MixesTokens(SwiGLU):
    def forward(self, hidden):
        return super().forward(hidden + F.pad(hidden, (0, 0, 1, -1)))


class MixesFeatures(SwiGLU):
    def forward(self, hidden):
        return self.linear_fc2(self.linear_fc1(hidden).chunk(2, -1)[0].softmax(-1))


class MixesHeads(Softmax):
    def forward(self, query, key, value):
        return super().forward(query, key, value + value.mean(1, keepdim=True))


class Narrows(SwiGLU):
    def forward(self, hidden):
        return super().forward(hidden)[..., :3]


class IgnoresWindows(nn.Module):
    def __init__(self, context):
        super().__init__()

    def forward(self, query, key, value):
        return value


class ReluSquared(nn.Module):
    def __init__(self, context):
        super().__init__()
        self.up = context.column_linear(context.size, context.model.ffn_hidden_size)
        self.down = context.row_linear(context.model.ffn_hidden_size, context.size)

    def forward(self, hidden):
        return self.down(self.up(hidden).relu().square())


class NormedQueries(GroupedQueries):
    """Its norms have the names of the built-in ones, whose gradients Megatron reduces itself."""

    def __init__(self, context):
        super().__init__(context)
        if context.model.qk_layernorm:
            self.q_layernorm = nn.RMSNorm(self.size)

    def forward(self, hidden, rotate):
        return super().forward(hidden, lambda heads: rotate(self.q_layernorm(heads)))


class DropsOut(GatedOutput):
    def __init__(self, context):
        super().__init__(context)
        self.register_buffer("tenth", torch.tensor([0.1]), persistent=False)

    def forward(self, hidden):
        assert self.tenth.dtype == torch.float32
        return F.dropout(super().forward(hidden), 0.5, self.training)


class MixesFeaturesLater(SwiGLU):
    def __init__(self, context):
        super().__init__(context)
        self.depth = context.layer

    def forward(self, hidden):
        return (MixesFeatures if self.depth else SwiGLU).forward(self, hidden)


class BatchStatistics(nn.BatchNorm1d):
    def __init__(self, context):
        super().__init__(context.size)

    def forward(self, values):
        return super().forward(values.flatten(0, -2)).view_as(values)


class RandomFeatures(nn.Module):
    """It has a random buffer, and children with names that a wrapper might want."""

    def __init__(self, context):
        super().__init__()
        self.place, self.size = (nn.Linear(context.size, context.size) for _ in range(2))
        self.register_buffer("directions", torch.randn(context.size, context.size) / 6)

    def forward(self, hidden):
        return self.size(self.place(hidden @ self.directions).tanh())


class Scalar(SwiGLU):
    def __init__(self, context):
        super().__init__(context)
        self.gain = nn.Parameter(torch.tensor(1.0))
