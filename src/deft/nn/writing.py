"""Greedy decoding with cached keys and values, held to a grammar. Shapes stay the same from token to token."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from deft.nn.layers import to_bias
from deft.nn.tokens import PADDING
from deft.nn.vlm import VLM, Seen

FORBIDDEN = -1
TOKENS_A_GRAPH = 4  # on a GPU, between the host's checks for the end


class Grammar(NamedTuple):
    """A finite automaton. It starts in the first state, and the answer is complete in the last."""

    choices: Tensor | None  # [C]: the ids that may occur, or None for the whole vocabulary
    moves: Tensor  # [states, C]: the state after each choice, or `FORBIDDEN`


@functools.cache
def free_text(vocabulary: int, end: int) -> Grammar:
    return Grammar(None, F.one_hot(torch.tensor([end, end]), vocabulary).int())


def slots(choices: Sequence[int], allowed: Sequence[int]) -> Grammar:
    """An answer of fixed length, whose i-th token is one of the first `allowed[i]` choices."""
    following = torch.arange(1, len(allowed) + 2)[:, None]
    is_allowed = torch.arange(len(choices)) < torch.tensor([*allowed, 0])[:, None]
    return Grammar(torch.tensor(choices), following.where(is_allowed, FORBIDDEN).int())


class Draft(NamedTuple):
    token: Tensor  # [B, 1]: the newest, which the cache lacks. `PADDING` once the answer is complete
    state: Tensor  # [B]: of the grammar
    cache: Tensor  # [layers, 2, B, S, kv_heads, d], with room for the whole answer
    valid: Tensor  # bool [B, S]
    row: Tensor  # [1]: of the cache, where the newest token goes
    position: Tensor  # [B, 1]


def write(
    run: Callable[..., Any],
    vlm: VLM,
    seen: Seen,
    prompt: Tensor,
    grammar: Grammar,
    most: int,
    opening: Sequence[int] = (),
) -> list[list[int]]:
    """How each prompt's answer goes on from its `opening`, cut off after `most` tokens."""
    stride = TOKENS_A_GRAPH if vlm.words.is_cuda else 1
    draft = run(_begin, vlm, seen, prompt, torch.tensor([[*opening, PADDING]] * len(prompt)), grammar, most + stride)
    tokens = [draft.token]
    while len(tokens) < most and (draft.state < len(grammar.moves) - 1).any():
        draft, more = run(_go_on, vlm, draft, grammar, stride)
        tokens += more
    return [[token for token in row if token != PADDING] for row in torch.cat(tokens[:most], 1).tolist()]


def _begin(vlm: VLM, seen: Seen, prompt: Tensor, answer: Tensor, grammar: Grammar, room: int) -> Draft:
    hidden, caches, valid, end = vlm.read(seen, prompt, answer)
    cache = torch.stack([x for pair in caches for x in pair]).unflatten(0, (-1, 2))
    token, state = _choose(vlm, hidden, torch.zeros_like(end[:, 0]), grammar)
    row = end.new_full((1,), valid.shape[1])
    return Draft(
        token, state, F.pad(cache, (0, 0, 0, 0, 0, room)), F.pad(valid, (0, room)), row, end + answer.shape[1] - 1
    )


def _go_on(vlm: VLM, draft: Draft, grammar: Grammar, count: int) -> tuple[Draft, list[Tensor]]:
    """Writes into the cache, but only where `valid` hides it, so the call can be repeated."""
    (token, state, cache, valid, row, position), tokens = draft, []
    for _ in range(count):
        x, rope = vlm.embed(token), vlm.config.decoder.rope(position[..., None])
        bias = to_bias(F.pad(valid, (0, 1), value=True), x.dtype)[:, None, None]
        hidden, new = vlm.decoder(x, rope, bias, None, [(k, v) for k, v in cache])
        cache.index_copy_(3, row, torch.stack([x for pair in new for x in pair]).unflatten(0, (-1, 2)))
        valid, row, position = valid.index_fill(1, row, True), row + 1, position + 1
        token, state = _choose(vlm, hidden, state, grammar)
        tokens.append(token)
    return Draft(token, state, cache, valid, row, position), tokens


def _choose(vlm: VLM, hidden: Tensor, state: Tensor, grammar: Grammar) -> tuple[Tensor, Tensor]:
    moves, is_complete = grammar.moves.index_select(0, state), state[:, None] == len(grammar.moves) - 1
    best = (
        vlm.logits(hidden[:, -1], grammar.choices).masked_fill(moves == FORBIDDEN, -torch.inf).argmax(1, keepdim=True)
    )
    token = best if grammar.choices is None else grammar.choices[best]
    return token.masked_fill(is_complete, PADDING), state.where(is_complete[:, 0], moves.gather(1, best)[:, 0])
