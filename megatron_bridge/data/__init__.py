"""From users' files to microbatches: sources, tokenizers, the cache and the order. Internal."""
