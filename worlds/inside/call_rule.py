"""Call one function of a contract's `rule.py`. Its text is our output, and status 3 says that it gave None."""

import json
import runpy
import sys
from contextlib import redirect_stdout

if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        result = runpy.run_path("rule.py")[sys.argv[1]](*json.load(sys.stdin))
    if result is None:
        sys.exit(3)
    if not isinstance(result, str):
        sys.exit(f"it returned {type(result).__name__}, and should return text or None")
    sys.stdout.buffer.write(result.encode(errors="replace"))
