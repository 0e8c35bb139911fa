"""The model families, their initial weights, and how they map to transformers' models. Internal."""
