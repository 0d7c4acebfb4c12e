"""`python -m mistral_sched` is `mistral-sched`."""

import sys

from mistral_sched.cli import main

if __name__ == "__main__":
    sys.exit(main())
