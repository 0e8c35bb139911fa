"""The types that hooks work with: events, `Hook`, the event bus and `Run`. Internal."""
