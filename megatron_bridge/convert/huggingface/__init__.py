"""Import from and export to the formats of transformers and PEFT."""
