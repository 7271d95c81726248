import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pretrain.engine.ranks import micro_batch_sizes


@given(st.integers(1, 300), st.integers(1, 80), st.integers(1, 9))
def test_without_groups_a_step_is_cut_evenly(samples, most, ranks):
    parts = np.array_split(np.arange(samples), ranks * math.ceil(samples / (most * ranks)))
    assert micro_batch_sizes(samples, most, ranks) == list(map(len, parts))


@given(st.integers(1, 300), st.integers(1, 20), st.integers(0, 60), st.integers(1, 9))
def test_a_step_is_cut_only_between_groups(samples, group, spare, ranks):
    sizes = micro_batch_sizes(samples, group + spare, ranks, group)
    assert sum(sizes) == samples
    assert len(sizes) % ranks == 0
    assert sizes[0] == max(sizes) <= group + spare
    assert all(end % group == 0 or end == samples for end in np.cumsum(sizes))
