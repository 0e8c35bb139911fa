"""This rank's model chunks: layers, patches, the LM head and the MoE auxiliary loss."""
