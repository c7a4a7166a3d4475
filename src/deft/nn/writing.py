"""Decoding with cached keys and values, held to a grammar. Shapes stay the same from token to token."""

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


class Spelling(NamedTuple):
    """An answer goes on from its `opening` by the `grammar`, and is cut off after `most` tokens."""

    grammar: Grammar
    most: int
    opening: Sequence[int] = ()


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
    temperature: float = 0,
) -> list[list[int]]:
    """Each prompt's answer, as a `Spelling` describes it. With a `temperature`, tokens are drawn by PyTorch."""
    stride = TOKENS_A_GRAPH if vlm.words.is_cuda else 1
    answer = torch.tensor([[*opening, PADDING]] * len(prompt))
    draft = run(_begin, vlm, seen, prompt, answer, grammar, most + stride, temperature)
    tokens = [draft.token]
    while len(tokens) < most and (draft.state < len(grammar.moves) - 1).any():
        draft, more = run(_go_on, vlm, draft, grammar, stride, temperature)
        tokens += more
    return [[token for token in row if token != PADDING] for row in torch.cat(tokens[:most], 1).tolist()]


def log_probs(vlm: VLM, seen: Seen, prompt: Tensor, tokens: Tensor, spelling: Spelling, temperature: float) -> Tensor:
    """Of `write` drawing each of `tokens` [B, T], among those that the grammar allows there. 0 on `PADDING`."""
    (choices, moves), opening = spelling.grammar, tokens.new_tensor(spelling.opening).expand(len(tokens), -1)
    places = tokens.clamp(min=0) if choices is None else (tokens[..., None] == choices).byte().argmax(-1)
    states, is_token = [torch.zeros_like(places[:, 0])], tokens != PADDING
    for place in places.T[:-1]:
        states.append(moves[states[-1], place].long().clamp(min=0))
    hidden = vlm.read(seen, prompt, torch.cat([opening, tokens], 1)).hidden[:, opening.shape[1] :]
    is_forbidden = (moves[torch.stack(states, 1)] == FORBIDDEN) & is_token[..., None]
    logits = (vlm.logits(hidden, choices) / temperature).masked_fill(is_forbidden, -torch.inf)
    return logits.log_softmax(-1).gather(2, places[..., None])[..., 0] * is_token


def pick(logits: Tensor, temperature: float) -> Tensor:  # [..., C] -> [...]
    """Gumbel's trick, since `multinomial` checks its input on the host."""
    return (logits - temperature * torch.empty_like(logits).exponential_().log() if temperature else logits).argmax(-1)


def _begin(
    vlm: VLM, seen: Seen, prompt: Tensor, answer: Tensor, grammar: Grammar, room: int, temperature: float
) -> Draft:
    hidden, caches, valid, end = vlm.read(seen, prompt, answer)
    cache = torch.stack([x for pair in caches for x in pair]).unflatten(0, (-1, 2))
    token, state = _choose(vlm, hidden, torch.zeros_like(end[:, 0]), grammar, temperature)
    row = end.new_full((1,), valid.shape[1])
    return Draft(
        token, state, F.pad(cache, (0, 0, 0, 0, 0, room)), F.pad(valid, (0, room)), row, end + answer.shape[1] - 1
    )


def _go_on(vlm: VLM, draft: Draft, grammar: Grammar, count: int, temperature: float) -> tuple[Draft, list[Tensor]]:
    """Writes into the cache, but only where `valid` hides it, so the call can be repeated."""
    (token, state, cache, valid, row, position), tokens = draft, []
    for _ in range(count):
        x, rope = vlm.embed(token), vlm.config.decoder.rope(position[..., None])
        bias = to_bias(F.pad(valid, (0, 1), value=True), x.dtype)[:, None, None]
        hidden, new = vlm.decoder(x, rope, bias, None, [(k, v) for k, v in cache])
        cache.index_copy_(3, row, torch.stack([x for pair in new for x in pair]).unflatten(0, (-1, 2)))
        valid, row, position = valid.index_fill(1, row, True), row + 1, position + 1
        token, state = _choose(vlm, hidden, state, grammar, temperature)
        tokens.append(token)
    return Draft(token, state, cache, valid, row, position), tokens


def _choose(vlm: VLM, hidden: Tensor, state: Tensor, grammar: Grammar, temperature: float) -> tuple[Tensor, Tensor]:
    moves, is_complete = grammar.moves.index_select(0, state), state[:, None] == len(grammar.moves) - 1
    logits = vlm.logits(hidden[:, -1], grammar.choices).masked_fill(moves == FORBIDDEN, -torch.inf)
    best = pick(logits, temperature)[:, None]
    token = best if grammar.choices is None else grammar.choices[best]
    return token.masked_fill(is_complete, PADDING), state.where(is_complete[:, 0], moves.gather(1, best)[:, 0])
