"""Turn the weights of a chat's responses into weights of their tokens."""

from dataclasses import replace

import numpy as np

from xsp.data.formats.messages import TURN_WEIGHT
from xsp.data.formats.objective_fields import Floats
from xsp.errors import InputError
from xsp.layout.shard import IGNORE
from xsp.tokenizer.chat_template import Chat, ChatEncoder, EncodedChat, is_trained


def encode_weighted(encoder: ChatEncoder, chat: Chat) -> tuple[EncodedChat, Floats | None]:
    """Encode a chat. If a response has a weight, also return the weight of each token."""
    if not any(TURN_WEIGHT in message for message in chat.messages):
        return EncodedChat(*encoder.encode_chat(chat)), None
    turn_weights = [message.get(TURN_WEIGHT, 1.0) for message in chat.messages]
    messages = [{key: value for key, value in message.items() if key != TURN_WEIGHT} for message in chat.messages]
    encoded = EncodedChat(*encoder.encode_chat(replace(chat, messages=messages)))
    trained = [n for n, message in enumerate(messages) if message["role"] == "assistant" and is_trained(message)]
    is_labelled, last = np.array(encoded.labels) != IGNORE, turn_weights[trained[-1]] if trained else 1.0
    weights = np.where(is_labelled, last, 1.0).astype(np.float32)
    # Masking some responses shows which tokens are theirs. The last is never masked, since that may change the text.
    for weight in {turn_weights[n] for n in trained} - {last}:
        masked = [
            m | {"loss": False} if n in trained and turn_weights[n] == weight else m for n, m in enumerate(messages)
        ]
        ids, labels, _ = EncodedChat(*encoder.encode_chat(replace(chat, messages=masked)))
        if list(ids) != list(encoded.ids):
            raise InputError("the responses have different weights, which this model's chat format cannot express.")
        weights[is_labelled & (np.array(labels) == IGNORE)] = weight
    return encoded, weights
