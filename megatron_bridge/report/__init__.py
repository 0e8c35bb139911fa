"""One HTML page about some runs, made from the files in their folders. Internal."""
