"""Events, hooks, the bus between them, and the run as a hook sees it. Internal."""
