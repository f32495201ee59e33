"""How the SQL stores index labels.

Theory of operation: the table `labels` has a row for each label of each conversation. The row repeats the
conversation's `updated`, so a page of the newest is one range of an index, however many have the label. A conversation
with no labels has no rows, and its appends cost nothing more.

A query with several labels walks the range of the rarest, as far as a short count tells. Each row has a `mask`, which
is a Bloom filter of all its conversation's labels. So nearly all rows that lack the other labels are passed over in
the index, and only the rest are looked up.
"""

import json
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

from agent_fsm.stores.base import INFO_FIELDS, ConversationInfo

COUNT_UP_TO = 1000
_MASK_BITS = 63
_BITS_PER_LABEL = 4
_LABELS = INFO_FIELDS.index("labels")


class Entries(NamedTuple):
    digests: list[str]
    """One for each label. The label itself and an id could be too long for an entry of a Postgres index."""
    mask: int


def entries(labels: Mapping[str, str]) -> Entries:
    hashes = [sha256(f"{key}={value}".encode()).digest() for key, value in labels.items()]
    bits = {byte % _MASK_BITS for each in hashes for byte in each[-_BITS_PER_LABEL:]}
    return Entries([each[:16].hex() for each in hashes], sum(1 << bit for bit in bits))


def read_info(row: Sequence[Any]) -> ConversationInfo:
    """From the columns INFO_FIELDS, in which the labels are JSON text or null."""
    values = list(row)
    values[_LABELS] = json.loads(values[_LABELS]) if values[_LABELS] else {}
    return ConversationInfo(*values)
