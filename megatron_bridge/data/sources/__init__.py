"""Opens the sources that a recipe names, and divides them into splits."""
