"""Generated tokens, a tokenizer whose text is those tokens in decimal, and the optional real data."""

import json
import lzma
import os
from pathlib import Path

import numpy as np
import pytest
from transformers import PreTrainedTokenizerFast

from dedup.text.loading import numeral_tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = Path(os.environ.get("DEDUP_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
ID_COUNT = 300
HEADER = [1, 2]
TEMPLATE = "{% for m in messages %}1 {{ 2 if m.role == 'system' else 3 }} {{ m.content }} 4 {% endfor %}1 5"


def numerals(id_count=ID_COUNT):
    return PreTrainedTokenizerFast(tokenizer_object=numeral_tokenizer(id_count), chat_template=TEMPLATE)


def ids(seed, count):
    """Tokens that start with one that no nearby seed starts with, and that hold none of the template's."""
    tokens = np.random.default_rng(seed).integers(10, ID_COUNT, count).tolist()
    return [10 + seed % (ID_COUNT - 10), *tokens[1:]][:count]


def text(tokens):
    return " ".join(map(str, tokens))


def shared_parts(cord):
    return [(s.start, s.stop, s.chunk, s.offset) for s in cord.segments if s.chunk]


def data_path(name):
    if not (DATA / name).exists():
        pytest.skip(f"needs {name} from the real data, whose folder DEDUP_TEST_DATA names")
    return DATA / name


def data_rows(name):
    with lzma.open(data_path(name), "rt") as lines:
        return [json.loads(line) for line in lines]
