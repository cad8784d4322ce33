import datetime

import pytest

import reflctrl


@pytest.mark.real_model
def test_the_bundled_direction_steers_smollm3():
    """Greedy, so the responses can part only at a delimiter. The date is part of the prompt."""
    responses = reflctrl.load().generate(
        ["What is 17 + 25?"] * 2,
        strength=[-1, 2],
        temperature=0,
        max_tokens=180,
        date=datetime.date(2027, 1, 4),
    )
    less, more = (response.thinking.split("\n\n") for response in responses)
    assert less[0] == more[0]
    assert "17" in less[0] and "25" in less[0]  # the wording varies with the processor
    assert more[1].startswith("Wait")
    assert not less[1].startswith("Wait")
