"""A microbatch on its way through the model: its events, the edits of hooks, and its losses."""
