"""Files: text, compression, durable writes and the Hugging Face hub. Internal."""
