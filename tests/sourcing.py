"""Load sources without a task around them."""

from flatgrpo.chat.template import ChatTemplate
from flatgrpo.prompts import splits, tables
from flatgrpo.prompts.curriculum import Curriculum
from flatgrpo.prompts.source import Encoder, load_sources

import tiny


def sources(config, tokenizer=None, context=None, vocab_size=None, section="data"):
    if config.model.name == "x":
        config.model.name = str(tiny.ROOT / "tests/stored/model")  # only its config is read
    template = ChatTemplate(tokenizer or tiny.make_tokenizer(), kwargs=config.data.chat_template_kwargs)
    return load_sources(config, section, Encoder(config, template, context, vocab_size))


def drawn(config, sources, step):
    """The source and the row of each prompt of a step."""
    curriculum = Curriculum(config, sources)
    return [(prompt.source, prompt.id) for prompt in curriculum.prompts(curriculum.pick(step))]


def rows(settings, section, expected=()):
    """The dataset that the settings name, with only the rows of their split."""
    dataset, chosen = splits.choose(tables.load(settings, section, expected), settings, section)
    return dataset.select(chosen, keep_in_memory=True)
