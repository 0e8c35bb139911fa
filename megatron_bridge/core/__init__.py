"""What a hook is written against: events, `Hook` and `Run`. Nothing here imports torch."""
