def share_of_a(completions, **_):
    return [text.count("a") / (len(text) + 1) for text in completions]


def early_letters(completions, **_):
    texts = [messages[0]["content"] for messages in completions]
    return [sum("a" <= letter <= "m" for letter in text) / 6 for text in texts]


def a_by_turn(completions, **_):
    turns = [[m["content"] for m in messages if m["role"] == "assistant"] for messages in completions]
    return [share_of_a(texts) for texts in turns]


def tool_results(completions, **_):
    return [sum(m["role"] == "tool" and m["content"] == "3" for m in messages) for messages in completions]


def add(a: int, b: int) -> int:
    """Add.

    Args:
        a: One number.
        b: Another.
    """
    return a + b
