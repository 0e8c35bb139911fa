"""The recipe's schema and its loading from YAML. Nothing here imports torch. Internal."""
