"""What an audit found, as plain data, and its summary, page and card."""
