"""From the sample order to this rank's microbatches, with prefetching."""
