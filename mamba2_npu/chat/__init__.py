"""Chats, as training and generation share them: messages, templates, reasoning and tool calls."""
