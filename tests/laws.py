"""What the tests of laws share. A law holds for every input, and its expected value comes from a naive method."""

import os
import threading
from collections import Counter
from contextlib import contextmanager

from hypothesis import HealthCheck, Phase, settings

from tests.support import mock_server

BAD = "[bad]"
"""The model below refuses a prompt that has this in it."""


def law(examples):
    """Seeded, and few, since an example runs Spark jobs. LAW_EXAMPLES=200 searches further, and shrinks."""
    more = int(os.environ.get("LAW_EXAMPLES", 0))
    phases = [Phase.explicit, Phase.generate, *([Phase.shrink] if more else [])]
    return settings(
        max_examples=more or examples,
        derandomize=True,
        phases=phases,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )


def said_to(prompt):
    """What the model answers, or None if it refuses."""
    return None if prompt is None or BAD in prompt else f"re: {prompt.split()[0]}"


@contextmanager
def counting_model():
    """A model that is always right, and counts the prompts and tokens that it is asked for, apart from our probes.

    Set `refuses_after` to a number of further answers, after which the key has run out.
    """
    lock = threading.Lock()

    def say(body, earlier):
        prompt = body["messages"][-1]["content"]
        is_probe = prompt.split()[0] == "Hi"
        with lock:
            if server.refuses_after is not None and server.refuses_after <= 0:
                return 401, {"error": "The key has expired."}
            server.asked[prompt] += not is_probe
            if said_to(prompt) is None:
                return 400, {"error": "Refused."}
            text = '{"words": [1]}' if "response_format" in body else said_to(prompt)
            usage = {"prompt_tokens": len(prompt.split()), "completion_tokens": len(text.split())}
            if not is_probe:
                server.tokens.update(usage)
                server.refuses_after = server.refuses_after and server.refuses_after - 1
        return 200, {"choices": [{"message": {"content": text}, "finish_reason": "stop"}], "usage": usage}

    with mock_server(say) as server:
        server.asked, server.tokens, server.refuses_after = Counter(), Counter(), None
        yield server
