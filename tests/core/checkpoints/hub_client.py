"""Reads `zoo` commands as JSON lines, and answers each with its output and its error."""

import io
import json
import sys
import time
import traceback
from contextlib import redirect_stderr, redirect_stdout

from zoo.cli import main


def run_command(arguments):
    if arguments[0] == "python":
        exec(arguments[1], {})
    else:
        sys.argv = ["zoo", *arguments]
        main()


time.sleep = lambda _: None  # skips the backoff between retries
for line in sys.stdin:
    out, log, error = io.StringIO(), io.StringIO(), None
    try:
        with redirect_stdout(out), redirect_stderr(log):
            run_command(json.loads(line))
    except SystemExit as system_exit:
        error = str(system_exit.code) if system_exit.code else None
    except Exception:
        error = traceback.format_exc()
    print(json.dumps({"out": out.getvalue(), "log": log.getvalue(), "error": error}), flush=True)
