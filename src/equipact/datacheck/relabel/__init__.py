"""The direct test: label the same inputs again in other poses."""
