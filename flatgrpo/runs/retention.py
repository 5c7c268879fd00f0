"""Delete and overwrite only what we wrote. A user's file in a folder that has to go moves to the run's kept/."""

import hashlib
import os
import re
from collections.abc import Container
from itertools import count
from pathlib import Path

from flatgrpo.errors import UserError, log
from flatgrpo.files import link_or_copy, listing, numbered, remove, retried
from flatgrpo.runs import migrate

# A run deletes or replaces these, or what they hold. Not rollouts/, which another program may fill.
OWN = (
    "weights checkpoints final best best_steps base abandoned trained tokens evals evaluated eval_parts curriculum "
    "stuck metrics.jsonl changes.jsonl launched.toml"
)
OUR_FOLDERS = re.compile(r"final|best|abandoned|evals|curriculum|step_\d+(-\w+)*")
OUR_FILES = re.compile(  # in those
    r"((own_)?adapter\w*|model(-\d+-of-\d+)?)\.safetensors|model\.safetensors\.index\.json|\.metadata|__\d+_\d+\.distcp"
    r"|((adapter|generation|tokenizer|\w*processor)_)?config\.json|(version|best|progress|step_\d+)\.json|undivided"
    r"|(tokenizer|vocab|merges|spiece|sentencepiece\.bpe|added_tokens|special_tokens_map|chat_template)\.\w+"
    r"|(part-\d+-of-\d+|rows|samples)\.parquet|metrics\.jsonl|\..*\.tmp|\.nfs.*"
)
CARD, SECOND_CARD = "README.md", "README.flatgrpo.md"
SIGNATURE = "# flatgrpo "  # starts the line of a model card that has the digest of all the others


def check_is_ours(run: Path) -> None:
    """Refuse to begin a run in a folder that has other files under its names."""
    taken = [name for name in OWN.split() if (run / name).is_file() or listing(run / name)]
    # Only now look for a run. Another of its processes may be starting too, and that makes locks/ first.
    if taken and not any((run / name).exists() for name in ("locks", "config.json", "sampler.json")):
        raise UserError(
            f"{run} has {', '.join(taken)} but no config.json, and a run would delete or replace files there. "
            "Set another output_dir, or move those away."
        )


def signed(card: str) -> str:
    """With a comment in its front matter, by which we can tell whether the user has edited it."""
    return card.replace("\n", f"\n{SIGNATURE}{hashlib.sha256(card.encode()).hexdigest()[:16]}\n", 1)


@retried
def is_ours(file: Path) -> bool:
    if file.is_symlink() or not OUR_FOLDERS.fullmatch(file.parent.name):
        return file.parent.name == "additional_chat_templates" or file.parent.name.endswith(".tmp")
    if file.name not in (CARD, SECOND_CARD):
        return bool(OUR_FILES.fullmatch(file.name))
    text = file.read_text(encoding="utf-8", errors="replace")
    return SIGNATURE in text and text == signed(re.sub(f"{SIGNATURE}.*\n", "", text, count=1))


@retried
def carry_over(old: Path, new: Path, run: Path) -> None:
    """Before `new` replaces the model folder `old`, give it the files that the user has added there.

    A .json or .jinja file that differs from its replacement may have been edited, and is copied to kept/.
    """
    for file in _files(old):
        target = new / file.relative_to(old)
        if not (is_ours(file) or target.exists() or (file.name == CARD and migrate.is_old_card(file))):
            _copy(file, target)
            log(f"Kept your file {file}, which was made for the previous weights.")
        elif not is_ours(file) or _is_replaced(file, target):
            _keep(file, run)


def _is_replaced(file: Path, target: Path) -> bool:
    is_setting = file.suffix in (".json", ".jinja") and file.name != "version.json"
    return is_setting and target.exists() and file.read_bytes() != target.read_bytes()


def prune(root: Path, before: int, keep_every: int = 0, spare: Container[int] = ()) -> None:
    """Delete the steps below `before`, except multiples of `keep_every`. Also clears what an earlier call could not."""
    old = {step: path for step, path in numbered(root).items() if step < before and step not in spare}
    paths = [path for step, path in old.items() if not keep_every or step % keep_every]
    discard([*root.glob(".*.old"), *paths], root.parent)


def discard(paths: list[Path], run: Path) -> None:
    """Delete the paths, and only warn of a failure. Each is hidden first, so that nobody finds half a folder."""
    for path in paths:
        try:
            if not path.name.startswith("."):
                for file in _files(path):
                    if not is_ours(file):
                        _keep(file, run)
                path = path.rename(path.with_name(f".{path.name}.old"))
            remove(path)
        except OSError as error:
            log(f"warning: could not delete {path}: {error}")


@retried
def _files(path: Path) -> list[Path]:
    return [file for file in [path, *path.rglob("*")] if file.is_file() or file.is_symlink()]


def _copy(file: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if file.is_symlink():
        target.symlink_to(file.readlink())
    else:
        link_or_copy(str(file), str(target))


def _keep(file: Path, run: Path) -> None:
    target = run / "kept" / str(file.relative_to(run)).removeprefix("abandoned/")
    names = (target.with_name(f"{file.name}.{number}") if number else target for number in count())
    target = next(name for name in names if not os.path.lexists(name))
    _copy(file, target)
    log(f"{file} may be yours, so it is kept as {target}.")
