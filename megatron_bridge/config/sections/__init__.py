"""The recipe's schema, a file for each section."""
