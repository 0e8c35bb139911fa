"""The data pipeline, from users' files through tokens and samples to microbatches. Internal."""
