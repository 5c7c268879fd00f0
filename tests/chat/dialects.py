"""Short chat templates with the awkward habits of four model families, and episodes in which a script is the model."""

import json
import re

from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import AutoConfig, PreTrainedTokenizerFast

import chatty
import tiny

LISTED = "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
# Sets `why` and `text`. Only turns since the user's last message keep their reasoning.
SPLIT = (
    "{% set halves = m.content.rpartition('</think>') %}{% set text = halves[2].strip() %}"
    "{% set why = (m.reasoning_content or halves[0].replace('<think>', '')).strip() %}"
    "{% set recent = 'user' not in messages[loop.index:] | map(attribute='role') %}"
)
CALLS = "{% for call in m.tool_calls or [] %}{% set f = call.function %}"

# It opens the reasoning for the model, writes values bare, and gives results to the user's role.
QWEN = (
    LISTED + "{% for m in messages %}" + SPLIT + "{% if m.role == 'assistant' %}<|im_start|>assistant\n"
    "{% if recent %}<think>\n{{ why }}\n</think>\n\n{% endif %}{{ text }}" + CALLS + "<tool_call>\n"
    "<function={{ f.name }}>\n{% for key, value in f.arguments.items() %}<parameter={{ key }}>\n{{ value }}\n"
    "</parameter>\n{% endfor %}</function>\n</tool_call>{% endfor %}"
    "{% else %}<|im_start|>user\n{{ '=' if m.role == 'tool' }}{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)
# Later ones of that kind no longer look for reasoning in the content.
QWEN_APART = QWEN.replace("m.content.rpartition('</think>')", "['', '', m.content]")

# Nothing ends a turn but the next role's token, and every turn gets a pair of <think> tags.
GLM = (
    LISTED + "{% for m in messages %}" + SPLIT + "{% if m.role == 'assistant' %}<|assistant|>\n"
    "<think>{{ why if recent }}</think>{{ '\\n' + text if text }}" + CALLS + "{{ '\\n' }}<tool_call>{{ f.name }}\n"
    "{% for key, value in f.arguments.items() %}<arg_key>{{ key }}</arg_key>\n"
    "<arg_value>{{ value if value is string else value | tojson }}</arg_value>\n{% endfor %}</tool_call>{% endfor %}"
    "{% else %}{{ '<|observation|>' if m.role == 'tool' else '<|user|>' }}\n{{ m.content }}{% endif %}{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt }}"
)

# A call is the whole turn, and has no tags. Results are quoted, under a role of another name.
LLAMA = (
    LISTED + "{% for m in messages %}<|start_header_id|>{{ m.role.replace('tool', 'ipython') }}<|end_header_id|>"
    "{% if 'tool_calls' in m %}{{ raise_exception('one call') if m.tool_calls | length != 1 }}" + CALLS + "{{ "
    "{'name': f.name, 'parameters': f.arguments} | tojson }}{% endfor %}"
    "{% else %}{{ m.content | tojson if m.role == 'tool' else m.content | trim }}{% endif %}<|eot_id|>{% endfor %}"
    "{{ '<|start_header_id|>assistant<|end_header_id|>' if add_generation_prompt }}"
)

# It refuses a turn as the model wrote it, names a result after the call before it, and has three ways to end a turn.
# An answer removes the reasoning of the calls before it.
HARMONY = (
    LISTED + "{% set last = namespace(name=none) %}{% for m in messages %}"
    "{{ raise_exception('channels') if '<|channel|>' in m.content ~ m.thinking }}"
    "{% set final = loop.last and not add_generation_prompt %}"
    "{% set answered = messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') %}"
    "{% if m.thinking and (final or (m.tool_calls and not answered | list)) %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{{ raise_exception('two texts') if m.content and m.thinking }}"
    "{% set f = m.tool_calls[0].function %}{% set last.name = f.name %}<|start|>assistant to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% elif m.role == 'tool' %}{{ raise_exception('no call') if last.name is none }}"
    "<|start|>functions.{{ last.name }}<|message|>{{ m.content | tojson }}<|end|>"
    "{% else %}{% set last.name = none %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}"
    "<|message|>{{ m.content }}{{ '<|return|>' if final else '<|end|>' }}{% endif %}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)

FUNCTIONS = '''
def repeat(text: str, times: int) -> str:
    """Repeat.

    Args:
        text: What.
        times: How often.
    """
    return text * times

def show(code: str, flag: bool, items: list[int], share: float, table: dict | None = None) -> str:
    """Show.

    Args:
        code: A.
        flag: B.
        items: C.
        share: D.
        table: E.
    """
    return repr((code, flag, items, share, table))

def again(messages):
    return "again" if sum(m["role"] == "user" for m in messages) < 2 else None

def more(messages):
    return "more"

def nothing(completions, **_):
    return [0] * len(completions)
'''


def make_tokenizer(template):
    """Bytes and special tokens. It names no end of turn, so all of them have to be found."""
    backend = Tokenizer(BPE({byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, eos_token="</s>")
    unwritten = {"<|constrain|>", "<|python_tag|>", "<|eom_id|>"}
    tokenizer.add_tokens(sorted({*re.findall(r"<\|\w+\|>", template), *unwritten}), special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return tokenizer


def load(folder, template, *flags, row=None):
    """A task with this template. Its model has no weights, so play it with `chatty.play`."""
    tokenizer = make_tokenizer(template)
    ends = dict(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, max_position_embeddings=65536)
    AutoConfig.for_model("llama", **tiny.COMMON | tiny.SHAPE | ends).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    (folder / "functions.py").write_text(FUNCTIONS)
    (folder / "rows.jsonl").write_text(json.dumps(row or {"prompt": "q"}))
    (folder / "run.toml").write_text(
        f"""
        model.name = "{folder}/model"
        data.path = "{folder}/rows.jsonl"
        rewards = [{{ name = "{folder}/functions.py:nothing" }}]
        infer = {{ prompts_per_step = 1, group_size = 1, max_new_tokens = 500 }}
        chat = {{ tools = ["{folder}/functions.py:repeat", "{folder}/functions.py:show"], max_turns = 20 }}
        """
    )
    return chatty.load_task(folder / "run.toml", *flags)


def turns(records, tokenizer):
    """The context and the tokens of each run of trained tokens, as text."""
    found = []
    for record in records:
        ids, mask = record["input_ids"], [*record["loss_mask"], False]
        for start in (i for i in range(1, len(mask)) if mask[i] and not mask[i - 1]):
            found.append((tokenizer.decode(ids[:start]), tokenizer.decode(ids[start : mask.index(False, start)])))
    return found
