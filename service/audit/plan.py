"""How much an audit sends, fixed before it starts."""

from dataclasses import dataclass

CHECKS = ("usage", "timing", "canary", "context", "load")
DEFAULT_TRIALS, MIN_TRIALS, MAX_TRIALS = 20, 10, 1000
DEFAULT_PROMPT_TOKENS, MIN_PROMPT_TOKENS = 256, 32
DEFAULT_CONTEXT_BOUND, MIN_CONTEXT = 32_768, 512
MAX_TOKENS = 1 << 24

ROUNDS = 3
CONCURRENCY = 8
CANARY_REPLY_TOKENS = 24
CALIBRATION_LETTERS = (16, 64, 160)
LOAD_PROBES = 2
LOAD_LETTERS = 48
LOAD_REPLY_TOKENS = 16
_CANARY_PROMPT_TOKENS = 16


@dataclass(frozen=True)
class Stage:
    checks: tuple[str, ...]
    requests: int
    prompt_tokens: int  # Roughly, and without the chat template's.

    @property
    def name(self) -> str:
        return " and ".join(self.checks)


@dataclass(frozen=True)
class Plan:
    checks: tuple[str, ...] = CHECKS
    trials: int = DEFAULT_TRIALS
    prompt_tokens: int = DEFAULT_PROMPT_TOKENS
    advertised_context: int | None = None
    stated_context: int | None = None

    @property
    def claimed_context(self) -> int | None:
        return self.stated_context or self.advertised_context

    @property
    def tried_context(self) -> int | None:
        """Only the operator, and never the server, can ask for a prompt past the default bound."""
        return self.stated_context or (self.advertised_context and min(self.advertised_context, DEFAULT_CONTEXT_BOUND))

    @property
    def stages(self) -> list[Stage]:
        trial_requests = 2 + 3 * 2 * self.trials  # A warm-up for each tenant, then three kinds of two requests.
        crowd = ROUNDS * CONCURRENCY
        load_requests = 1 + 3 * LOAD_PROBES + crowd  # Whether logprobs are given, each probe alone, and the crowd.
        context = (*CALIBRATION_LETTERS, self.tried_context) if self.tried_context else ()
        costs = {
            ("usage", "timing"): (trial_requests, trial_requests * self.prompt_tokens),
            ("canary",): (crowd, crowd * _CANARY_PROMPT_TOKENS),
            ("context",): (len(context), sum(context)),
            ("load",): (load_requests, load_requests * LOAD_LETTERS),
        }
        return [
            Stage(chosen, *cost)
            for checks, cost in costs.items()
            if (chosen := tuple(check for check in checks if check in self.checks))
        ]

    @property
    def requests(self) -> int:
        return sum(stage.requests for stage in self.stages)

    @property
    def request_bound(self) -> int:
        """With room for as many retries after 429."""
        return 2 * self.requests
