"""`python -m jaxdnn doctor` and `python -m jaxdnn bench`."""

import argparse
import sys

from jaxdnn._bench import command as _bench
from jaxdnn._tools import doctor as _doctor


def _main() -> int:
    parser = argparse.ArgumentParser("python -m jaxdnn")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="check the install, and say how to mend it")
    _bench.add_arguments(commands.add_parser("bench", help="time jaxdnn against its peers"))
    args = parser.parse_args()
    return _doctor.main() if args.command == "doctor" else _bench.main(args)


if __name__ == "__main__":
    sys.exit(_main())
