"""From a row, however it spells a conversation, to messages in one form."""
