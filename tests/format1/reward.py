def count_a(completions, **_):
    return [text.count("a") / 6 for text in completions]
