"""`python -m helion_pallas` is the `helion-pallas` command."""

from helion_pallas.command import main

main()
