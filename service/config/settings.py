"""The server's settings. Flags override the environment, which overrides one TOML file."""

import difflib
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, field_validator, model_validator
from pydantic_core import ErrorDetails

from dedup import DedupError
from dedup.blend.rules import DEFAULT_TOLERANCE
from dedup.identity import require_name
from dedup.requests.narrowing import NARROWING_FIELDS, NarrowingField
from dedup.requests.options import Reuse
from service.config.backends import BackendSettings, Credential
from service.config.defaults import DEFAULT_DB, DEFAULT_MODEL
from service.config.file import CONFIG_VARIABLE, ENVIRONMENT_PREFIX, read_settings

_ENVIRONMENT = "in the environment"
_TABLES = ("defaults", "tenants")
_MAX_WORKERS = 256


def _reject_bool(value: object) -> object:
    if isinstance(value, bool):  # It would be read as 0 or 1.
        raise ValueError("it must be a number")
    return value


Integer = Annotated[int, BeforeValidator(_reject_bool)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_reject_bool)]
Count = Annotated[Integer, Field(ge=0)]
Positive = Annotated[Integer, Field(ge=1)]
Seconds = Annotated[Number, Field(ge=0)]
Interval = Annotated[Number, Field(gt=0)]
Name = Annotated[str, Field(min_length=1)]


class Policy(BaseModel, extra="forbid", frozen=True):
    """One tenant's permissions and limits. A limit of None means that there is none."""

    reuse: Annotated[tuple[Reuse, ...], Field(min_length=1)] = ("exact", "blend", "off")
    requests_per_minute: Positive | None = None
    max_queued: Positive = 256
    max_bytes_in_flight: Positive = 128 * 2**20
    quota_tokens: Annotated[int, Field(ge=2)] | None = None
    reserved_tokens: Count = 0
    retention_seconds: Seconds | None = None
    max_chunks: Count = 256
    max_published_characters: Count = 4_000_000
    narrow_by: tuple[NarrowingField, ...] = NARROWING_FIELDS
    normalise: bool = False
    arrange: bool = False
    nominate: bool = False
    reply_cache_seconds: Seconds = 0
    profile: bool = False

    @property
    def default_reuse(self) -> Reuse:
        """The reuse mode of a request that names none. It is `blend` only if no exact mode is allowed."""
        preferred: tuple[Reuse, ...] = ("exact", "off", "blend")
        return next(mode for mode in preferred if mode in self.reuse)

    @model_validator(mode="after")
    def _reserve_fits_quota(self) -> Self:
        if self.quota_tokens is not None and self.reserved_tokens > self.quota_tokens:
            raise ValueError("reserved_tokens is more than quota_tokens")
        return self


class Settings(BaseModel, extra="forbid", frozen=True):
    """Everything that configures a server. With `tokenizer` or `backends`, no model is loaded."""

    model: Name = DEFAULT_MODEL
    tokenizer: Name | None = None
    backends: tuple[BackendSettings, ...] = ()
    workers: Annotated[Positive, Field(le=_MAX_WORKERS)] | Literal["auto"] = 1
    backend_key: Credential | None = None
    model_aliases: dict[Name, Name] = {}
    backend_idle_seconds: Interval = 600
    backend_dead_seconds: Interval = 60
    reply_buffer_bytes: Positive = 256 * 2**20
    health_seconds: Interval = 2
    plan_seconds: Interval = 2
    db: Path = Path(DEFAULT_DB)
    host: Name = "127.0.0.1"
    port: Annotated[Integer, Field(ge=0, le=65_535)] = 8000
    kv_tokens: Annotated[int, Field(ge=2)] | None = None
    seats: Positive | None = None
    device: Name | None = None
    dtype: Name | None = None
    reproducible: bool = True
    cuda_graphs: bool = True
    tolerance: Annotated[Number, Field(gt=0, le=1)] = DEFAULT_TOLERANCE
    calibration: Name | None = None
    spot_checks: Annotated[Number, Field(ge=0, le=1)] = 0
    merge_seconds: Seconds = 0
    host_tokens: Count = 0
    disk: Path | Literal[False] | None = None
    disk_bytes: Positive | None = None
    private_on_disk: bool = False
    speculation: Annotated[Number, Field(ge=0, le=0.5)] = 0
    shared_state: Name | None = Field(None, repr=False)  # It may hold a password.
    share_blocks: bool = True
    tenant_header: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")] | None = None
    proxy_key: Credential | None = None
    max_body_bytes: Positive = 8 * 2**20
    max_queued: Positive = 1024
    max_bytes_in_flight: Positive = 512 * 2**20
    tenant_memory_bytes: Positive = 2 * 2**30
    drain_seconds: Seconds = 25
    price: Annotated[Number, Field(ge=0)] | None = None
    nominee_tenants: Annotated[Integer, Field(ge=2, le=100)] = 3
    reference_tenants: tuple[Name, ...] = ()
    retire_seconds: Interval = 14 * 86_400
    access_log: Path | None = None
    otlp_endpoint: Annotated[str, Field(pattern=r"^https?://\S+$")] | None = Field(None, repr=False)
    defaults: Policy = Policy()
    tenants: dict[str, Policy] = {}

    def policy(self, tenant: str) -> Policy:
        return self.tenants.get(tenant, self.defaults)

    @cached_property
    def nominates(self) -> bool:
        return bool(self.reference_tenants) or any(each.nominate for each in (self.defaults, *self.tenants.values()))

    def models_meant_by(self, name: object) -> list[str]:
        """What a request's `model` may stand for, best first: itself, its own alias, and those whose pattern fits."""
        if not isinstance(name, str):
            return []
        own = [self.model_aliases[name]] if name in self.model_aliases else []
        return [name, *own, *(model for alias, model in self.model_aliases.items() if fnmatchcase(name, alias))]

    @model_validator(mode="before")
    @classmethod
    def _inherit_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        defaults, tenants = values.get("defaults"), values.get("tenants")
        if not isinstance(defaults, dict) or not isinstance(tenants, dict):
            return values
        merged = {name: defaults | own if isinstance(own, dict) else own for name, own in tenants.items()}
        return values | {"tenants": merged}

    @field_validator("backends", mode="before")
    @classmethod
    def _split_urls(cls, backends: object) -> object:
        if not isinstance(given := [backends] if isinstance(backends, str) else backends, list):
            return backends
        return [one for entry in given for one in (_split(entry) if isinstance(entry, str) else [entry])]

    @field_validator("reference_tenants", mode="before")
    @classmethod
    def _split_names(cls, names: object) -> object:
        return [name.strip() for name in names.split(",")] if isinstance(names, str) else names

    @field_validator("model_aliases", mode="before")
    @classmethod
    def _split_aliases(cls, aliases: object) -> object:
        if not isinstance(given := [aliases] if isinstance(aliases, str) else aliases, list):
            return aliases
        pairs = [pair.partition("=") for entry in given for pair in _split(str(entry))]
        if not all(alias and model for alias, _, model in pairs):
            raise ValueError("each alias must be written NAME=MODEL")
        return {alias: model for alias, _, model in pairs}

    @field_validator("backends")
    @classmethod
    def _each_backend_once(cls, backends: tuple[BackendSettings, ...]) -> tuple[BackendSettings, ...]:
        for url, count in Counter(backend.url for backend in backends).items():
            if count > 1:
                raise ValueError(f"{url} is given more than once")
        return backends

    @model_validator(mode="after")
    def _header_has_its_key(self) -> Self:
        if self.proxy_key and not self.tenant_header:
            raise ValueError("proxy_key needs tenant_header, in which the proxy names the tenant")
        if self.backends and self.tenant_header and not self.proxy_key:
            raise ValueError("a gateway's tenant_header needs proxy_key, or any caller could name any tenant")
        return self

    @field_validator("workers", mode="wrap")
    @classmethod
    def _workers_are_a_count(cls, workers: object, validate: Callable[[object], object]) -> object:
        try:
            return validate(workers)
        except ValidationError:
            raise ValueError(f"it must be auto, or a number from 1 to {_MAX_WORKERS}") from None

    @field_validator("tenants")
    @classmethod
    def _tenants_have_names(cls, tenants: dict[str, Policy]) -> dict[str, Policy]:
        for name in tenants:
            require_name("a tenant's name", name)
        return tenants

    @field_validator("disk", mode="before")
    @classmethod
    def _disk_is_a_folder_or_off(cls, disk: object) -> object:
        if disk is False or disk == "false":
            return False
        if not (disk and isinstance(disk, str | Path)):  # An empty path would be the working folder.
            raise ValueError("it must be the path of a folder, or false for none")
        return disk

    @field_validator("access_log", mode="before")
    @classmethod
    def _access_log_is_a_file_or_off(cls, path: object) -> object:
        if path is False or path == "false":
            return None
        if not (path is None or (path and isinstance(path, str | Path))):
            raise ValueError('it must be the path of a file, "-" for the standard output, or false for none')
        return path

    @field_validator("db")
    @classmethod
    def _db_is_a_file(cls, db: Path) -> Path:
        if str(db) == ":memory:":
            raise ValueError("the server needs a file, which also holds its keys")
        return db


def _split(urls: str) -> list[str]:
    return urls.replace(",", " ").split() or [urls]


def load_settings(flags: Mapping[str, Any], environment: Mapping[str, str], file: str | None) -> Settings:
    """Merge and validate the three sources. An error names the wrong key and where it came from."""
    file = file or environment.get(CONFIG_VARIABLE)
    layers = {
        f"in {file}": read_settings(file) if file else {},
        _ENVIRONMENT: _read_environment(environment),
        "among the flags": {key: value for key, value in flags.items() if value is not None},
    }
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for origin, layer in layers.items():
        for other in ("tokenizer", "backends") if "model" in layer else ():
            if other in layer:
                raise DedupError(f"model and {other} are both set {origin}: give one of them")
            values.pop(other, None)
        values |= layer
        origins |= dict.fromkeys(layer, origin)
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        problem = min(error.errors(), key=lambda problem: problem["type"] == "missing")  # A misspelt key says more.
        raise DedupError(_explain(problem, origins)) from None


def _read_environment(environment: Mapping[str, str]) -> dict[str, str]:
    known = {ENVIRONMENT_PREFIX + key.upper(): key for key in Settings.model_fields if key not in _TABLES}
    for name in sorted(environment.keys() - known.keys() - {CONFIG_VARIABLE}):
        if name.startswith(ENVIRONMENT_PREFIX):  # Not an error: other programs write to the environment too.
            warnings.warn(f"{name} is not a setting, and is ignored{_suggestion(name, known)}", stacklevel=1)
    return {key: environment[name] for name, key in known.items() if environment.get(name)}


def _explain(problem: ErrorDetails, origins: Mapping[str, str]) -> str:
    path = [str(part) for part in problem["loc"]]
    cause = problem["msg"].removeprefix("Value error, ")
    if not path:
        return cause
    origin = origins[path[0]]
    key = f"{ENVIRONMENT_PREFIX + path[0].upper() if origin == _ENVIRONMENT else '.'.join(path)} {origin}"
    if problem["type"] == "tuple_type":
        examples = {"backends": '["http://127.0.0.1:8001"]', "reference_tenants": '["canary"]'}
        example = examples.get(path[0], '["exact", "off"]')
        return f"{key} must be a list, such as {example}"
    if problem["type"] != "extra_forbidden":
        return f"{key} is wrong: {cause}"
    if len(path) == 1 and path[0] in Policy.model_fields:
        return f"{key} belongs under [defaults] or [tenants.NAME]"
    if path[0] in _TABLES and path[-1] in Settings.model_fields:
        return f"{key} belongs at the top, before any [table]"
    table = BackendSettings if path[0] == "backends" else Policy if path[1:] else Settings
    return f"{key} is not a setting{_suggestion(path[-1], table.model_fields)}"


def _suggestion(wrong: str, known: Mapping[str, object]) -> str:
    return "".join(f"; did you mean {name}?" for name in difflib.get_close_matches(wrong, known, 1, 0.75))
