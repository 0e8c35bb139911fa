"""An MLP and an attention core, written as for one process. They run in every layout."""

import torch
import torch.nn.functional as F


class StarReLU(torch.nn.Module):
    """An MLP with a squared ReLU that has a learned scale and shift (Yu et al., 2022)."""

    def __init__(self, context, scale=0.9):
        super().__init__()
        hidden, width = context.model.hidden_size, context.model.ffn_hidden_size
        self.up = context.column_linear(hidden, width)
        self.down = context.row_linear(width, hidden)
        self.scale = torch.nn.Parameter(torch.tensor([scale]))
        self.shift = torch.nn.Parameter(torch.tensor([-0.45]))

    def forward(self, hidden):
        return self.down(self.scale * F.relu(self.up(hidden)).square() + self.shift)


class ALiBi(torch.nn.Module):
    """Causal attention whose scores fall with distance, at each head's own slope (Press et al.)."""

    def __init__(self, context):
        super().__init__()
        count = context.model.num_attention_heads
        self.slopes = [2 ** (-8 * (head + 1) / count) for head in context.heads]

    def forward(self, query, key, value):
        positions = torch.arange(query.size(2), device=query.device)
        distances = positions[:, None] - positions
        slopes = torch.tensor(self.slopes, device=query.device)[:, None, None]
        bias = (-slopes * distances).masked_fill(distances < 0, -torch.inf)
        return F.scaled_dot_product_attention(query, key, value, bias.to(query.dtype))
