"""Runs a command against a scripted model that asks for the same search 50 times.

python examples/scripted.py loopstop run -- python examples/agent.py
"""

import os
import subprocess
import sys

from loopstop.testing import ScriptedModel, call, say

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with ScriptedModel([call("search_web", query="Acme revenue")] * 50 + [say("I give up.")]) as model:
        exit_code = subprocess.call(sys.argv[1:], env={**os.environ, **model.environment})
    print(f"The scripted model received {len(model.requests)} requests.")
    sys.exit(exit_code)
