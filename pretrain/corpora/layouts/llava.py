"""LLaVA's conversations: a request to describe the image, and the caption as the reply."""

from typing import Any

from pretrain.corpora.account import Account

COLUMNS = ("conversations",)


def is_conversation(cell: object) -> bool:
    turns = cell if isinstance(cell, list) else []
    return bool(turns) and all(
        isinstance(turn, dict) and isinstance(turn.get("value"), str) for turn in turns
    )


def captions_in(turns: list[dict[str, Any]], account: Account) -> list[str]:
    """The replies of a longer conversation answer questions, and describe nothing: it is left out."""
    replies = [turn["value"].strip() for turn in turns if turn.get("from") in ("gpt", "assistant")]
    account.skipped["longer_conversations"] += len(replies) > 1
    return replies if len(replies) == 1 else []
