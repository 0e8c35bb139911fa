"""The optimizer and its learning rate, gradient reduction, and ZeRO sharding."""
