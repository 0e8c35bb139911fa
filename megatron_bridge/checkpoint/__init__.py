"""The store on disk, which docs/reference/checkpoint-format.md describes, and resharding. Internal."""
