"""This rank's chunks of the model: layers, patches, the LM head and the MoE loss."""
