"""`python -m results`: the results consumer."""

from results.consumer import main

main()
