"""The keys of each section of a recipe, with their defaults and validation."""
