"""A server's counts of drafts, read from its Prometheus metrics.

plait and vLLM name these counters alike, each after its own prefix.
"""

from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

from plait.bench.serve.client import Client
from plait.bench.serve.results import Speculation

_FIELDS = {
    "spec_decode_num_drafts_total": "steps",
    "spec_decode_num_draft_tokens_total": "drafted",
    "spec_decode_num_accepted_tokens_total": "accepted",
}


async def read_speculation(client: Client) -> Speculation | None:
    """The totals since the server started, over all its engines. None if it does not give them."""
    text = await client.metrics()
    totals = Counter[str]()
    try:
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                if field := _FIELDS.get(sample.name.rpartition(":")[2]):
                    totals[field] += int(sample.value)
    except (ValueError, IndexError, OverflowError):
        return None
    return Speculation(**totals) if len(totals) == len(_FIELDS) else None


def speculation_between(
    before: Speculation | None, after: Speculation | None
) -> Speculation | None:
    """What was added between two readings. None if nothing was drafted.

    Also None if a counter fell, as it does when a server restarts or another replica answers.
    """
    if before is None or after is None:
        return None
    added = Speculation(
        steps=after.steps - before.steps,
        drafted=after.drafted - before.drafted,
        accepted=after.accepted - before.accepted,
    )
    return added if added.steps > 0 and added.drafted > 0 and added.accepted >= 0 else None
