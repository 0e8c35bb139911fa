"""The store on disk, which docs/checkpoint-format.md describes, and resharding. Internal."""
