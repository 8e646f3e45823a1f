"""`python -m equipact`, which is how torchrun starts the command."""

from equipact.cli import main

if __name__ == "__main__":
    main()
