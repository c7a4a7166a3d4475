import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import ByteLevelBPETokenizer

import deft
from deft.nn.writing import FORBIDDEN

HORIZON, WIDTH = 50, 3
STEPS = np.arange(HORIZON)
COSINES = np.cos(np.pi * STEPS[:, None] * (STEPS + 0.5) / HORIZON) * np.sqrt(np.where(STEPS, 2, 1) / HORIZON)[:, None]
CHUNKS = np.random.default_rng(0).normal(0, 0.05, (300, HORIZON, WIDTH)).cumsum(1).clip(-1, 1)
FAST = deft.FastTokenizer.fit(CHUNKS[:250], 400)


def test_a_chunk_comes_back_as_its_rounded_spectrum(tmp_path):
    FAST.save(tmp_path / "fast")
    loaded, counts = deft.FastTokenizer.load(tmp_path / "fast"), []
    for chunk in [*CHUNKS[250:], -np.ones((HORIZON, WIDTH)), np.ones((HORIZON, WIDTH))]:
        counts.append(len(tokens := loaded.encode(chunk)))
        expected = COSINES.T @ np.round(10 * COSINES @ chunk) / 10
        np.testing.assert_allclose(FAST.decode(tokens, HORIZON, WIDTH), expected, atol=1e-6)
    assert np.mean(counts) < HORIZON * WIDTH / 3


def test_the_released_layout_is_read_without_running_its_code(tmp_path):
    def spell(chunk):
        return "".join(chr(int(x) + 354) for x in np.round(10 * COSINES @ chunk).ravel())

    (theirs := ByteLevelBPETokenizer()).train_from_iterator(map(spell, CHUNKS), 500, show_progress=False)
    theirs.save(str(tmp_path / "tokenizer.json"))
    settings = {"min_token": -354, "scale": 10, "auto_map": {"AutoProcessor": "processing_action_tokenizer.Processor"}}
    (tmp_path / "processor_config.json").write_text(json.dumps(settings))
    (tmp_path / "processing_action_tokenizer.py").write_text("raise SystemExit")
    fast = deft.FastTokenizer.load(tmp_path)
    tokens = fast.encode(CHUNKS[0])
    assert tokens == theirs.encode(spell(CHUNKS[0])).ids
    state, moves = 0, fast.grammar(HORIZON * WIDTH, range(len(fast))).moves
    for token in tokens:
        state = moves[state, token]
        assert state != FORBIDDEN
    assert state == len(moves) - 1


@given(st.integers(0, 1000))
def test_whatever_the_grammar_allows_is_a_whole_chunk(seed):
    random, moves, state, tokens = np.random.default_rng(seed), FAST.grammar(12, range(len(FAST))).moves.numpy(), 0, []
    while state < len(moves) - 1:
        tokens.append(random.choice(np.flatnonzero(moves[state] != FORBIDDEN)))
        state = moves[state, tokens[-1]]
    assert FAST.decode(tokens, 4, 3).shape == (4, 3)


def test_a_wrong_count_is_an_error_and_not_zeros():
    tokens = FAST.encode(CHUNKS[0])
    for wrong in (tokens[:-1], tokens + tokens[:1]):
        with pytest.raises(deft.DeftError, match="do not spell the 150 numbers"):
            FAST.decode(wrong, HORIZON, WIDTH)
    assert np.abs(FAST.decode(tokens[:-1], HORIZON, WIDTH, may_be_cut=True) - CHUNKS[0]).mean() < 0.05
