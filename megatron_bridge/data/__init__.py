"""From users' files to microbatches: sources, tokenizers, the token cache and the data order."""
