import json
import subprocess
import sys

import pytest


@pytest.mark.real_model
def test_the_bundled_direction_steers_smollm3():
    """Greedy, so the two responses can part only at a delimiter."""
    question = "What is 17 + 25?"
    options = "--compare --json --strength 2 --temperature 0 --max-tokens 200"
    result = subprocess.run(
        [sys.executable, "-m", "reflctrl", "ask", question, *options.split()],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    plain, steered = json.loads(result.stdout).values()
    assert plain["thinking"].split("\n\n")[0] == steered["thinking"].split("\n\n")[0]
    assert steered["reflection_steps"] > plain["reflection_steps"]
    assert "42" in plain["thinking"]
