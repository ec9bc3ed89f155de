"""Works out what a model call has cost, in US dollars."""

from contextlib import suppress

from pydantic_ai import ModelResponse

from perdure._shared.errors import Failure
from perdure.agents._records import AgentErrorCode

_PRICED_TOKENS = 1_000_000


def cost_of(response: ModelResponse, prices: tuple[float, float] | None) -> float:
    """Raise `Failure` if the cost is not known, since a limit on it would then never be reached."""
    used = response.usage
    if prices is None and used.cost is not None:
        return float(used.cost)

    why = "did not say how many tokens it used"
    if not used.unmeasured_requests:
        if prices is not None:
            return (
                used.input_tokens * float(prices[0]) + used.output_tokens * float(prices[1])
            ) / _PRICED_TOKENS
        with suppress(LookupError, ValueError):
            return float(response.cost().total_price)
        why = "has no known price; give app.agent prices=(input, output), in dollars for a million tokens"
    message = f"max_cost can't be kept, since model {response.model_name!r} {why}"
    raise Failure(message, AgentErrorCode.AGENT_COST_UNKNOWN, retryable=False)
