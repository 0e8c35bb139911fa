"""The subcommands of `megatron-hooks`."""
