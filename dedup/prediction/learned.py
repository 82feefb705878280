"""What is known of one public chunk: the plain data that an analysis writes and a vocabulary stores."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from dedup.errors import DedupError

FORMAT_VERSION = 1
_MOST_LINKS = 256
_MOST_FEATURES = 1024

Probability = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(ge=-1000, le=1000)]
Links = Annotated[dict[Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")], Probability], Field(max_length=_MOST_LINKS)]
Kinds = Annotated[dict[Annotated[str, Field(pattern=r"^[\w+#.-]{1,32}$")], Probability], Field(max_length=_MOST_LINKS)]


class _Data(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class TextWeights(_Data):
    """A logistic regression from the features of a prompt's literal text to this chunk."""

    tokenizer: Annotated[str, Field(max_length=64)]  # Its fingerprint. The features mean nothing under another.
    bias: Weight
    features: Annotated[list[Annotated[int, Field(ge=0, lt=1 << 32)]], Field(max_length=_MOST_FEATURES)]
    weights: list[Weight]

    @model_validator(mode="after")
    def _require_one_weight_each(self) -> Self:
        if len(self.features) != len(self.weights):
            raise ValueError("there must be one weight for each feature")
        return self


class Learned(_Data):
    version: Literal[1]
    share: Annotated[float, Field(gt=0, le=1)]  # Of all requests, those that hold this chunk.
    next: Links = {}  # That the tenant's next request holds the other chunk.
    rest: Probability = 1.0  # For a chunk that is not in `next`, that probability is this much of its share.
    together: Links = {}  # That the same prompt holds the other chunk.
    kinds: Kinds = {}
    text: TextWeights | None = None

    @classmethod
    def checked(cls, fields: object) -> Self:
        if not isinstance(fields, dict):
            raise DedupError('"predictions" must be an object')
        if (version := fields.get("version")) != FORMAT_VERSION:
            raise DedupError(
                f"the predictions have format version {version!a:.20}, and this release reads {FORMAT_VERSION}"
            )
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise DedupError(f"the predictions' field {place!a:.90} is unusable: {first['msg']}") from None
