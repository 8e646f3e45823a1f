"""What a data check returns, and how it is shown."""
