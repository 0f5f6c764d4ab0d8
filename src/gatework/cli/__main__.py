"""Entry point for `python -m gatework.cli` and `torchrun -m gatework.cli`."""

from gatework.cli import main

main()
