"""The recipe: its schema, its YAML files and its units. Nothing here imports torch. Internal."""
