import numpy as np

from tests.support import ids, text


def chat(system, *turns):
    roles = ["system", *("user", "assistant") * len(turns)]
    return [{"role": role, "content": text(tokens)} for role, tokens in zip(roles, (system, *turns), strict=False)]


def tokens_of(candidate):
    return [int(word) for word in candidate.text.split()]


def spliced_log(seed, requests=40, tenants=6):
    """Prompts that are made of slices of a few documents, and that often go on from the tenant's last one."""
    random = np.random.default_rng(seed)
    documents, last, log = [ids(number, 260) for number in range(5)], {}, []
    for number in range(requests):
        tenant = f"t{random.integers(tenants)}"
        prompt = list(last.get(tenant, []) if random.random() < 0.4 else documents[0][: random.choice([0, 150])])
        for part in range(random.integers(1, 3)):
            start, stop = random.choice([0, 0, 0, 37, 90]), random.choice([170, 200, 260, 260])
            prompt += documents[random.integers(5)][start:stop] + ids(
                1000 + 3 * number + part, random.choice([0, 5, 70])
            )
        last[tenant] = prompt[:900]
        log.append((tenant, prompt))
    return log
