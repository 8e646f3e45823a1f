"""The user's data, read and checked against the contract."""
