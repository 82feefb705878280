"""Finds the model to audit, and the context that the server advertises for it."""

from dataclasses import dataclass
from http import HTTPStatus

from dedup import DedupError
from service.audit.client import Client
from service.audit.documents import dig, first_count
from service.audit.errors import StatusError
from service.audit.keys import Tenant

_ATTEMPTS = 3
_CONTEXT = ("max_model_len", "context_length", "context_window", "max_context_length", "meta.n_ctx")


@dataclass(frozen=True)
class Model:
    name: str
    context: int | None


async def find_model(client: Client, wanted: str | None) -> Model:
    """A model that is asked for by name need not be listed, since servers have aliases."""
    client.allow(_ATTEMPTS)
    try:
        entries = dig((await client.request(Tenant.A, "/models")).document, "data")
    except StatusError as error:
        if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
            raise
        entries = None
    models = {
        name: Model(name, first_count(entry, *_CONTEXT) or None)
        for entry in (entries if isinstance(entries, list) else ())
        if isinstance(name := dig(entry, "id"), str)
    }
    if wanted:
        return models.get(wanted, Model(wanted, None))
    if not models:
        raise DedupError(f"{client.keys.quote(client.root)}/models lists no model: check the URL, or give --model")
    if len(models) > 1:
        raise DedupError(f"the server has several models, so give --model: {client.keys.quote(', '.join(models))}")
    return next(iter(models.values()))
