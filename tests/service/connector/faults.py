"""Plants one fault at a time in the connector, and shows that the tests catch each. Run it in vLLM's environment."""

import os

from benchmarks.vllm_sharing.model import VLLM_ENVIRONMENT
from tests.faults import Fault, main

INTERNALS, SCHEDULER = "service/connector/internals.py", "service/connector/scheduler"
TESTS = "tests/service/connector"
PROPERTIES = f"{TESTS}/test_properties.py"
INDEPENDENCE = f"{PROPERTIES}::test_a_hit_never_depends_on_what_other_tenants_have_sent"
RIGHT_KV = f"{PROPERTIES}::test_no_tenant_reads_wrong_or_foreign_kv_while_text_comes_and_goes"

# The check at the start would turn sharing off for a fault that it can see, so these spare its requests.
FAULTS = [
    Fault(
        "a tenant that caches under the public hashes",
        INTERNALS,
        "                request.block_hashes = own\n",
        "                request.block_hashes = request.block_hashes if request.request_id.isdigit() else own\n",
        f"{PROPERTIES}::test_a_tenant_that_had_a_hit_and_then_computes_the_opening_writes_no_public_hash",
    ),
    Fault(
        "a tenant's own blocks left unsalted",
        f"{SCHEDULER}/scheduler.py",
        "        self._requests[request.request_id] = RequestState(",
        "        internals.rehash(request, '')\n        self._requests[request.request_id] = RequestState(",
        f"{PROPERTIES}::test_a_reply_to_published_text_alone_stays_under_its_salt_after_preemption",
    ),
    Fault(
        "one public hash past the match",
        f"{SCHEDULER}/pins.py",
        "hashes[: count * self",
        "hashes[: (count + 1) * self",
        RIGHT_KV,
    ),
    Fault(
        "blocks that are not pinned",
        f"{SCHEDULER}/pins.py",
        "            self._cache.evict(released := before - self._references.keys())\n",
        "            released = self._references.keys() - before\n",
        INDEPENDENCE,
    ),
    Fault(
        "pins kept after a removal",
        f"{SCHEDULER}/pins.py",
        "key.prefix not in ends or ",
        "",
        f"{TESTS}/test_removal.py",
    ),
    Fault(
        "a group's blocks for every tenant",
        f"{SCHEDULER}/openings.py",
        "self._scopes_of.get(tenant, _PUBLIC_ONLY)",
        "_PUBLIC_ONLY.union(*self._scopes_of.values())",
        f"{TESTS}/test_hits.py::test_a_groups_blocks_go_to_its_members_alone",
    ),
    Fault(
        "a group's checkpoint for every tenant",
        f"{SCHEDULER}/pins.py",
        "block.ends_hits_of & scopes",
        "True",
        f"{TESTS}/test_kinds.py::test_a_groups_checkpoint_inside_a_public_opening_does_not_show",
    ),
    Fault(
        "look-ahead tokens left out of a match",
        f"{SCHEDULER}/openings.py",
        "blocks[: self.geometry.whole_blocks(agreed)]",
        "blocks[: agreed // self.geometry.block_size]",
        f"{TESTS}/test_kinds.py::test_a_drafters_blocks_are_shared_only_if_the_tokens_after_them_agree",
    ),
    Fault(
        "a warm-up of any text",
        f"{SCHEDULER}/openings.py",
        "any(text.startswith(tokens) for text, _ in self._texts)",
        "True",
        f"{TESTS}/test_hits.py::test_nothing_is_kept_from_a_warm_up_with_any_other_token",
    ),
    Fault(
        "a budget that leaves the longest request no room",
        INTERNALS,
        "self.free_blocks() - longest",
        "self.free_blocks()",
        f"{TESTS}/test_budget.py::test_the_budget_leaves_room_for_the_longest_request",
    ),
]

if __name__ == "__main__":
    os.environ.update(VLLM_ENVIRONMENT)
    main(FAULTS, ["vllm.v1.core.sched.async_scheduler", "vllm.config", "transformers.models.llama.modeling_llama"])
