"""`python -m ct2stream` is the `ct2stream` command."""

from ct2stream.cli import main

main()
