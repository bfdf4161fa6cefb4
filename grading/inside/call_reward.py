"""Call a user's reward function: `call_reward.py FILE FUNCTION`, with its inputs on standard input."""

import json
import os
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path


def main() -> None:
    result = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # nothing that the function prints can pass for its result
    task, reply, transcript = json.load(sys.stdin)
    spec = spec_from_file_location("reward", sys.argv[1])
    assert spec and spec.loader
    module = sys.modules["reward"] = module_from_spec(spec)
    spec.loader.exec_module(module)
    reward = getattr(module, sys.argv[2])(task, reply, transcript, Path.cwd())
    print(float(reward), file=result, flush=True)


if __name__ == "__main__":
    main()
