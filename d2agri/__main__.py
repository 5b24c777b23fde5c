"""`python -m d2agri`, which is also how `torchrun -m d2agri` starts it."""

from d2agri.cli.main import main

main()
