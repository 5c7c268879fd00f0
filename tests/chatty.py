"""Play and score episodes in a test, with a tiny random model or with a script in the model's place.

The model of `write_config` often reasons, calls tools and ends its turn.
"""

import json
import string
from collections import Counter

import torch
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import infer
from flatgrpo.config import check_sampling, load_config
from flatgrpo.engine import Engine, make_engine
from flatgrpo.envs import Environment
from flatgrpo.episode import Episode
from flatgrpo.model import loading
from flatgrpo.prompts.curriculum import Curriculum
from flatgrpo.sampler import Sampler
from flatgrpo.task import Task
from flatgrpo.workers import run

import tiny

CALL = '<tool_call>{"name":"add",  "arguments":{"a":1,"b":2}}</tool_call>'  # spaced as no template would
FAILING, MALFORMED = '<tool_call>{"name":"add","arguments":{"a":1}}</tool_call>', "<tool_call>{oh</tool_call>"
THOUGHT = "<think>hm</think>"
# Each of these is one token to the model, and the tokenizer would spell all but the first and "ab" letter by letter.
LIKELY = {"</s>": 10.5, "a": 10, "b": 10, "ab": 9, THOUGHT: 10, CALL: 9.5, FAILING: 8, MALFORMED: 8}
PIECES = list(dict.fromkeys(["<unk>", "<s>", "</s>", *string.printable, *LIKELY]))

# Unless told to `keep` it, this strips the reasoning of earlier turns. The product never passes `keep`.
TEMPLATE = """{{ bos_token }}
{%- for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}
{%- set seen = namespace(user=0) %}
{%- for m in messages %}{% if m.role == "user" %}{% set seen.user = loop.index %}{% endif %}{% endfor %}
{%- for m in messages %}
    {{- m.role + ":" }}
    {%- if m.role != "assistant" %}{{ m.content }}
    {%- elif keep == "all" or (keep == "since_user" and loop.index > seen.user) %}{{ m.content }}
    {%- else %}{{ m.content.split("</think>")[-1] }}{% endif %}
    {%- for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
    {{- eos_token + "\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}assistant:{% endif %}"""

FUNCTIONS = '''
def add(a: int, b: int) -> int:
    """Add.

    Args:
        a: One number.
        b: Another.
    """
    return a + b

def undescribed(a):
    return a

def user(messages, answer):
    return "more " + answer if sum(m["role"] == "user" for m in messages) < 3 else None

def wants_more(messages, level):
    return None

def returns_a_number(messages):
    return 3

def sums(completions, **_):
    return [sum(m["role"] == "tool" and m["content"] == "3" for m in messages) for messages in completions]

def length(completion_ids, **_):
    return [len(ids) for ids in completion_ids]
'''


def make_tokenizer(template=TEMPLATE):
    backend = Tokenizer(BPE({piece: i for i, piece in enumerate(PIECES)}, [("a", "b")], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    special = dict(bos_token="<s>", eos_token="</s>", unk_token="<unk>")
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)


def save_model(folder):
    torch.manual_seed(0)
    settings = tiny.COMMON | tiny.SHAPE | dict(vocab_size=len(PIECES), max_position_embeddings=2048)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("phi", **settings))
    with torch.no_grad():
        model.lm_head.weight *= 0.3
        model.lm_head.bias[[PIECES.index(piece) for piece in LIKELY]] = torch.tensor(list(LIKELY.values()))
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)


def write_config(folder):
    save_model(folder / "model")
    (folder / "functions.py").write_text(FUNCTIONS)
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": p, "answer": p[0]}) + "\n" for p in PROMPTS))
    (folder / "run.toml").write_text(
        f"""
        output_dir = "{folder / "out"}"
        steps = 2
        model = {{ name = "{folder / "model"}", dtype = "float32" }}
        data.path = "{folder / "prompts.jsonl"}"
        rewards = [{{ name = "{folder / "functions.py"}:sums" }}, {{ name = "{folder / "functions.py"}:length" }}]
        infer = {{ prompts_per_step = 4, group_size = 6, max_new_tokens = 8, max_staleness = 0, temperature = 0.9 }}
        train.lr = 0.001
        [chat]
        tools = ["{folder / "functions.py"}:add"]
        environment = "{folder / "functions.py"}:user"
        max_turns = 4
        """
    )
    return str(folder / "run.toml")


PROMPTS = ["one", "and two", "3", "four?", "fifth"]


class ScriptedEngine(Engine):
    """Every episode writes these turns. The script runs on after each, unless the engine's rules stop it."""

    def __init__(self, tokenizer, turns):
        super().__init__(tokenizer, {tokenizer.eos_token_id})
        self.script = [tokenizer.encode(turn + "?" * 500, add_special_tokens=False) for turn in turns]
        self.played = Counter()

    def step(self):
        finished = [self.waiting.popleft() for _ in range(len(self.waiting))]
        for request in finished:
            episode = request.session or request
            any(self.add_token(request, token, -1.0) for token in self.script[self.played[episode]])
            self.played[episode] += 1
        return finished


def load_task(*arguments):
    config = load_config(list(map(str, arguments)))
    check_sampling(config)
    return Task(config)


def load(*arguments):
    """The engine, task and config of a command line. `engine.model` is the HF model."""
    config = (task := load_task(*arguments)).config
    model = loading.load_model(config.model.name, torch.float32, tiny.CPU)
    return make_engine(model, task.tokenizer, config.infer, config.compaction), task, config


def sample_step(engine, task, sources=None, step=0, worker=0, timings=None):
    sampler, curriculum = Sampler(task, engine, infer.run_episode), Curriculum(task.config, sources or task.train)
    return sampler.run(infer.sample_step(sampler, curriculum, step, worker, {} if timings is None else timings))[0]


def sample(engine, task, config=None, step=0, worker=0, timings=None):
    """A worker's rows of a step, as dicts by column. `config` may be left out, since the task has it."""
    timings = {} if timings is None else timings
    samples = sample_step(engine, task, None, step, worker, timings)
    timings |= engine.take_metrics()
    rows = [sample.columns() for sample in samples]
    for row in rows:
        row |= {"input_ids": row["input_ids"].tolist(), "loss_mask": row["loss_mask"].tolist()}
        if "advantages" not in row:
            row.setdefault("reward", None)
    return rows


def roll_out(*arguments, step=0, workers=1):
    """All rows of a step, for a command line."""
    loaded = load(*arguments, "--infer.workers", workers)
    records = [record for worker in range(workers) for record in sample(*loaded, step, worker)]
    return sorted(records, key=lambda record: record["episode_id"])


def play(task, script):
    """The rows of a step in which every episode writes the turns of the script."""
    return sample(ScriptedEngine(task.tokenizer, script), task)


def answers(task, text, end="</s>", context=""):
    """A turn as the task's parser reads it, and the messages with which its tools answer."""
    reply = task.template.parser.parse(text, end, context)
    reply.number_calls(0)
    env = Environment(task.environment, Episode(*task.train[0].take([0]), task.encoder))
    return reply, run(env.step(reply)) if reply.calls else []


def turns(record):
    """The context and the text of each run of masked-in tokens."""
    pieces, mask = [PIECES[i] for i in record["input_ids"]], [*record["loss_mask"], False]
    starts = [i for i in range(1, len(mask)) if mask[i] and not mask[i - 1]]
    return [("".join(pieces[:i]), "".join(pieces[i : mask.index(False, i)])) for i in starts]
