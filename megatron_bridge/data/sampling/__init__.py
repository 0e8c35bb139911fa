"""From tokens to samples and their order: packing, blends, streams and MLM masking."""
