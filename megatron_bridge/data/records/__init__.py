"""From a record (text, a chat, a prompt and completion) to token ids and a loss mask."""
