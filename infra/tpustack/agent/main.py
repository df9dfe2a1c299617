"""The agent's commands."""

from __future__ import annotations

import json
import sys


def main() -> None:
    command, *arguments = sys.argv[1:]
    if command == "serve":
        from .server import serve

        serve()
    elif command == "timer":
        from .release import run_timer

        run_timer(json.load(sys.stdin))
    elif command == "teardown":
        from .release import run_teardown

        run_teardown(json.load(sys.stdin))
    elif command == "token":
        from .google import fresh_token

        print(fresh_token()[0])
    elif command == "holders":
        from .processes import holders

        print(json.dumps(holders(arguments)))
    else:
        sys.exit(f"unknown command {command}")
