import math

import numpy as np
import pytest

from spellproof.protocol.evidence import ROW, ROW_BYTES, is_well_formed, rows_of

LARGEST = float(np.finfo(np.float32).max)


@pytest.mark.parametrize(
    ("field", "value", "is_sound"),
    [
        *((f, v, True) for f in ("logprob", "top_logprobs") for v in (-LARGEST, LARGEST, -0.0)),
        *((f, v, False) for f in ("logprob", "top_logprobs") for v in (math.nan, -math.inf)),
        *(("top_ids", token_id, token_id < 100) for token_id in (99, 100, 2**31 + 5)),
    ],
)
def test_any_one_number_that_is_not_finite_or_no_id_spoils_the_evidence(field, value, is_sound):
    rows = np.zeros(3, ROW)
    rows[field].flat[-1] = value
    assert is_well_formed(rows.tobytes(), vocab_size=100) is is_sound


def test_rows_keep_their_trailing_zeros_and_a_part_of_one_is_malformed():
    assert rows_of(bytes(2 * ROW_BYTES)) == [bytes(ROW_BYTES)] * 2
    assert not is_well_formed(bytes(ROW_BYTES + 1), vocab_size=100)
