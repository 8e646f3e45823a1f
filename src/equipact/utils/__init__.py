"""Helpers that several packages share. They know nothing of groups, laws or contracts."""
