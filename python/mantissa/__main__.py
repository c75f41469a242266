"""The `mantissa` command."""

import os
import signal
import sys

from mantissa._native import Error, core


def main() -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's own handler would wait for the command to end
    try:
        return int(core.run_program([os.fsencode(argument) for argument in sys.argv[1:]]))
    except Error as error:
        sys.exit(f"mantissa: {error}")


if __name__ == "__main__":
    sys.exit(main())
