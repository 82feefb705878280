import functools

import pytest
from transformers import AutoTokenizer

from tests.dedup.arranging.support import TEMPLATES
from tests.service.gateway.conftest import gateway, start_mock
from tests.service.nominations.support import Site

__all__ = ["gateway", "start_mock"]


@pytest.fixture(scope="session")
def words(smol):
    """A real tokenizer, with a template that writes tools and a variable."""
    template = "{% if motto %}{{ motto }}{% endif %}" + TEMPLATES["system first"].replace(
        "<|end|>", "{{ m.name }}<|end|>"
    )
    return AutoTokenizer.from_pretrained(smol, chat_template=template)


@pytest.fixture
def start(gateway, words, add_tenant):
    """A gateway at which every tenant nominates and is arranged."""
    key_of = functools.cache(add_tenant)

    async def start(defaults=None, tenants=None, **settings):
        defaults = {"nominate": True, "arrange": True} | (defaults or {})
        return Site(
            await gateway(planner_tokenizer=words, defaults=defaults, tenants=tenants or {}, **settings), key_of
        )

    return start
