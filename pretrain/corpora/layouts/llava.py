"""LLaVA's conversations: a request to describe the image, and the caption as the reply."""

from pretrain.corpora.account import Account
from pretrain.corpora.rows import Row

COLUMNS = ("conversations",)


def captions_of(row: Row, account: Account) -> list[str]:
    """A row's captions, also from a conversation. A longer one answers questions, and is left out."""
    turns = cell if isinstance(cell := row.raw("caption"), list) else []
    if not turns or not all(isinstance(turn, dict) and isinstance(turn.get("value"), str) for turn in turns):
        return row.texts("caption")
    replies = [turn["value"].strip() for turn in turns if turn.get("from") in ("gpt", "assistant")]
    account.skipped["longer_conversations"] += len(replies) > 1
    return replies if len(replies) == 1 else []
