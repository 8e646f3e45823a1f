"""The settings of the built-in recipes. No module here imports torch, so `--help` is quick."""
