"""Import from and export to Hugging Face's and Megatron's formats, and text generation."""
