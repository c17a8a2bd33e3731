from batching_support import Client

import seamline


def ask(llm, prompt, max_tokens=4, **keywords):
    """How many tokens were cached, the reply, and probabilities in which any changed bit of the cache shows."""
    return outcome(Client(llm, prompt, top_logprobs=3, max_tokens=max_tokens, temperature=0, **keywords))


def outcome(client):
    if isinstance(reply := client.wait(), Exception):
        raise reply
    return reply.cached_tokens, reply.tokens, [piece.logprobs for piece in client.events[:-1]]


def in_a_new_load(model, prompt, max_tokens=4, **options):
    with seamline.load(model, **{"devices": "cpu", "threads": 1, **options}) as llm:
        return ask(llm, prompt, max_tokens)


def entries(folder, part="*"):
    """By length."""
    return sorted(folder.glob(f"*-{part}.seamline"), key=length_of)


def length_of(path):
    return int(path.name.split("-")[1])
