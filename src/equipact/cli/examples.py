from equipact.data.examples import arrange, read_files

__all__ = ["arrange", "read_files"]
