import math
import tracemalloc
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pytest import approx

from flatgrpo import rollouts
from flatgrpo.config import Config
from flatgrpo.errors import UserError
from flatgrpo.rollouts import Sample

import stepping
import tiny

LIMITS = rollouts.Limits(step=3, max_staleness=1, vocab_size=10, context=6, temperature=0.5)
GOOD = {"input_ids": [1, 2, 3], "reward": 1.0, "group_id": 0}


def read(files, rank=0, ranks=1):
    return stepping.read_batch(
        files, LIMITS, Config(model={"name": "x"}, loss={"scale": "none"}), rank, ranks, tiny.CPU
    )


def test_absent_columns_take_their_defaults(tmp_path):
    batch, metrics = read(tiny.write_rollouts(tmp_path, [{"input_ids": [4, 5, 6], "advantages": 2}]))
    assert (batch.targets.tolist(), batch.advantages.tolist(), metrics["tokens"]) == ([5, 6], [2, 2], 2)
    assert batch.temperature.tolist() == [0.5, 0.5] and batch.old_logprobs.isnan().all()
    assert (metrics["reward"], metrics["policy_lag"], metrics["truncated_frac"]) == (None, None, 0)


def test_entry_i_describes_token_i_in_any_width(tmp_path):
    table = {
        "input_ids": pa.array([[4, 5, 6, 7]], pa.large_list(pa.uint8())),
        "loss_mask": pa.array([[0, 1, 0, 1]], pa.list_(pa.int8())),
        "logprobs": pa.array([[None, -1, math.nan, -3]], pa.list_(pa.float32(), 4)),
        "advantages": pa.array([[9, 0.5, 9, 1.5]], pa.list_(pa.float32())).cast(pa.list_(pa.float16())),
        "finish_reason": pa.array(["length"]).dictionary_encode(),
        "policy_version": pa.array([2], pa.uint16()),
        "temperature": pa.array([2], pa.float32()),
        "completion": pa.array(["a"], pa.large_string()),
    }
    pq.write_table(pa.table(table), tmp_path / "part.parquet")
    batch, metrics = read([tmp_path / "part.parquet"])
    assert [x.tolist() for x in (batch.targets, batch.old_logprobs, batch.advantages)] == [[5, 7], [-1, -3], [0.5, 1.5]]
    assert (metrics["truncated_frac"], metrics["policy_lag"], metrics["repetition_frac"]) == (1, 1, 0)


def test_baselines_follow_group_id_across_files_and_ranks(tmp_path):
    samples = [(7, 1.0), (2, 5.0), (7, 0.0), (7, None), (2, 3.0), (7, 1.0), (9, 4.0)]
    records = [{"input_ids": [0, i], "group_id": group, "reward": r} for i, (group, r) in enumerate(samples)]
    files = tiny.write_rollouts(tmp_path, records, parts=9)  # two are empty
    found = []
    for rank in range(3):
        batch, metrics = read(files, rank, 3)
        found += zip(batch.targets.tolist(), batch.advantages.tolist(), strict=True)
        assert (metrics["tokens"], len(batch.samples)) == (6, 2)
        assert [metrics[name] for name in ("reward", "no_signal_frac", "invalid_frac")] == approx(
            [14 / 6, 1 / 3, 1 / 7]
        )
    assert dict(found) == approx({0: 1 / 3, 1: 1, 2: -2 / 3, 4: -1, 5: 1 / 3, 6: 0})


def test_repetition_is_counted_and_changes_no_reward(tmp_path):
    records = [GOOD | {"completion": text} for text in ("again " * 500, "once", "", "twice")]
    batch, metrics = read(tiny.write_rollouts(tmp_path, records))
    assert (metrics["repetition_frac"], metrics["reward"], batch.advantages.any()) == (0.25, 1, False)


def test_the_rows_of_an_episode_count_once(tmp_path):
    records = [GOOD | {"episode_id": 0, "reward_a": 4.0}] * 3 + [
        GOOD | {"episode_id": 1, "reward": 0.0, "reward_a": 0.0}
    ]
    batch, metrics = read(tiny.write_rollouts(tmp_path, records))
    assert (batch.advantages.tolist(), metrics["reward"]) == ([0.5] * 6 + [-0.5] * 2, 0.5)
    assert metrics["reward_a"] == 2
    with pytest.raises(UserError, match=r"row 4.*episode 1"):
        read(tiny.write_rollouts(tmp_path, [*records, GOOD | {"episode_id": 1}]))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"input_ids": []}, "input_ids is empty"),
        ({"input_ids": [1, None]}, "input_ids holds a null"),
        ({"input_ids": [1, 10]}, "outside the vocabulary of 10"),
        ({"input_ids": [-1, 1]}, "outside the vocabulary of 10"),
        ({"input_ids": [1] * 7}, "7 tokens exceed the context of 6"),
        ({"logprobs": [0.0, 0.0]}, "logprobs has 2 entries for 3"),
        ({"logprobs": [0.0, -math.inf, 0.0]}, "logprobs is not finite"),
        ({"advantages": math.nan}, "advantages is not finite"),
        ({"loss_mask": [True, True, True]}, "loss_mask is true before token 1"),
        ({"loss_mask": [False, None, True]}, "loss_mask holds something other"),
        ({"prompt_len": 0}, "prompt_len is 0"),
        ({"temperature": 0.0}, "temperature is 0"),
        ({"reward": math.inf}, "reward is infinite"),
        ({"group_id": None}, "group_id is null"),
        ({"policy_version": 1}, "allows 2 to 3"),
        ({"policy_version": 4}, "allows 2 to 3"),
        ({"evictions": [{"at": 2, "start": 0, "count": 1}]}, "at <= 1"),
        ({"evictions": [{"at": 1, "start": 1, "count": 1}]}, "count <= at"),
        ({"evictions": [{"at": 1, "start": 0, "count": 1}, None]}, "evictions holds a null"),
    ],
)
def test_a_bad_row_is_named_with_its_file_and_cause(tmp_path, change, cause):
    with pytest.raises(UserError, match=f"part-000-of-001.parquet, row 70: .*{cause}"):
        read(tiny.write_rollouts(tmp_path, [GOOD] * 70 + [GOOD | change]))


@pytest.mark.parametrize(
    ("allowed", "indices", "cause"),
    [
        (zlib.compress(b"\xff\x03"), [0, 1], "2 entries for 3"),
        (zlib.compress(b"\xff\x03"), [0, 0, 2], "allowed_indices"),
        (zlib.compress(b"\xff\x03"), [1, 0, 0], "token 0 has an allowed set, and is masked out"),
        (zlib.compress(b"\x00\x02"), [0, 0, 1], "token 2 .* not in that set"),
        (b"\xff\x03", [0, 0, 1], "not compressed with zlib"),
    ],
)
def test_a_bad_allowed_set_is_named_with_its_row(tmp_path, allowed, indices, cause):
    table = pa.Table.from_pylist([GOOD | {"allowed_sets": [b"", allowed], "allowed_indices": indices}])
    pq.write_table(table.replace_schema_metadata({"format_version": "5"}), path := tmp_path / "part.parquet")
    with pytest.raises(UserError, match=f"row 0: .*{cause}"):
        read([path])


def test_a_bad_file_is_named_with_its_cause(tmp_path):
    with pytest.raises(UserError, match="Its columns: input_ids, reward"):
        read(tiny.write_rollouts(tmp_path, [{"input_ids": [1, 2], "reward": 1}]))
    with pytest.raises(UserError, match='"reward" holds string'):
        read(tiny.write_rollouts(tmp_path, [GOOD | {"reward": "1"}]))
    path = stepping.write_records(tmp_path / "new.parquet", [GOOD], {"format_version": 6})
    with pytest.raises(UserError, match="format 6"):
        read([path])
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match=r"new\.parquet is not a whole parquet file"):
        read([path])


@pytest.mark.parametrize(
    ("columns", "version"),
    [
        ({}, 1),
        ({"image_files": (b"a", b"b", b"a")}, 2),
        ({"scores_by_token": [0.0, 0.0, 1.0]}, 3),
        ({"kept_counts": [0, 3, 2], "image_files": (b"a",)}, 4),
    ],
)
def test_a_sample_is_read_as_it_was_written_in_the_lowest_format_that_holds_it(tmp_path, columns, version):
    sample = Sample([1, 2, 3], prompt_len=2, reward=1.0, group_id=0, extra={"answer": "4", "reward_f": 2}, **columns)
    rollouts.write(path := tmp_path / "part.parquet", [Sample([4, 5], group_id=0), sample, sample])
    invalid, *found = rollouts.read(path, LIMITS, all_columns=True)
    assert rollouts.metadata(path, "format_version") == version and not invalid.has_reward
    expected = GOOD | {"prompt_len": 2, "loss_mask": [False, False, True], "temperature": 0.5, "answer": "4"}
    for sample in found:
        lists = {name: x.tolist() if hasattr(x, "tolist") else x for name, x in sample.columns().items()}
        assert lists == expected | {"reward_f": 2} | columns
    assert rollouts.read(path)[1].extra == {"reward_f": 2}


def test_the_writer_keeps_every_column_of_uneven_samples_and_rewards_are_floats(tmp_path):
    extras = [{"reward_a": None}, {"reward_a": None, "reward_b": 1, "note": "x"}]
    rollouts.write(path := tmp_path / "part.parquet", [Sample([1, 2], extra=extra) for extra in extras])
    table = pq.read_table(path)
    assert (table["note"].to_pylist(), table["reward_b"].to_pylist()) == ([None, "x"], [None, 1])
    assert {table[name].type for name in ("reward", "reward_a", "reward_b")} == {pa.float64()}
    with pytest.raises(UserError, match='cannot store the column "note"'):
        rollouts.write(path, [Sample([1, 2], extra={"note": note}) for note in (1, "x")])


def test_a_file_is_torn_if_its_end_or_its_middle_is_damaged(tmp_path):
    (path,) = tiny.write_rollouts(tmp_path, [GOOD] * 9)
    whole = path.read_bytes()
    assert not rollouts.is_torn(path) and not rollouts.is_torn(tmp_path / "absent.parquet")
    for damaged in (b"", whole[:-20], bytes(100) + whole[100:]):
        path.write_bytes(damaged)
        assert rollouts.is_torn(path)


@pytest.mark.parametrize("samples", [[], [Sample([4, 5], group_id=0)]], ids=["empty", "all invalid"])
def test_a_part_without_a_reward_can_be_trained_on(tmp_path, samples):
    rollouts.write(path := tmp_path / "part.parquet", samples)
    batch, metrics = read([path])
    assert (metrics["samples"], metrics["tokens"], metrics["reward"]) == (len(samples), 0, None)
    assert not batch.denominators.any() and not batch.weights.any()


def read_with(tmp_path, records, **loss):
    config = Config(model={"name": "x"}, loss={"scale": "none"} | loss, infer={"max_new_tokens": 5})
    batch, metrics = stepping.read_batch(tiny.write_rollouts(tmp_path, records), LIMITS, config, 0, 1, tiny.CPU)
    return batch, metrics


def test_the_overlong_penalty_grows_over_the_buffer_with_the_longest_turn(tmp_path):
    records = [GOOD | {"input_ids": [1] * (1 + length), "loss_mask": None} for length in (1, 2, 3, 5)]
    records.append(GOOD | {"input_ids": [1] * 6, "loss_mask": [False, True, True, False, True, True]})
    batch, metrics = read_with(tmp_path, records, overlong_buffer=3, overlong_penalty=3)
    assert [sample.advantages for sample in batch.samples] == approx([0.8, 0.8, -0.2, -2.2, 0.8])  # of 0, 0, -1, -3, 0
    assert metrics["reward"] == 1


def test_a_truncated_episode_stays_in_the_baseline_and_leaves_the_loss(tmp_path):
    cut = GOOD | {"episode_id": 1, "reward": 0.0}
    batch, metrics = read_with(tmp_path, [GOOD, cut, cut | {"finish_reason": "length"}], mask_truncated=True)
    assert (batch.weights.tolist(), batch.denominators.tolist(), metrics["tokens"]) == ([[0.5, 0.5]], [[2, 2]], 2)


@pytest.mark.parametrize(
    ("normalize", "denominators"),
    [("token", [6] * 6), ("sequence", [4] * 2 + [8] * 4), ("constant", [10] * 6)],
)
def test_the_rows_of_an_episode_are_one_sequence(tmp_path, normalize, denominators):
    records = [GOOD | {"reward": 0.0}, *[GOOD | {"episode_id": 0}] * 2, GOOD | {"reward": None}]
    assert read_with(tmp_path, records, normalize=normalize)[0].denominators[0].tolist() == denominators


def test_only_rank_zero_scans_for_repetition(tmp_path):
    files = tiny.write_rollouts(tmp_path, [GOOD | {"completion": "again " * 500}])
    assert [read(files, rank, 2)[1]["repetition_frac"] for rank in (0, 1)] == [1, None]


def test_each_reward_is_normalised_apart_before_it_is_weighted(tmp_path):
    """By hand: 0, 100, 200 have a deviation of 100, and 1, 0 one of the root of 1/2."""
    scores = [(0, 1), (100, 0), (200, None), (5, 1), (5, 1)]
    rows = [
        GOOD | {"group_id": row // 3, "reward": wide - 2 * (narrow or 0), "reward_wide": wide, "reward_narrow": narrow}
        for row, (wide, narrow) in enumerate(scores)
    ]
    config = Config(model={"name": "x"}, loss={"scale": "reward"})

    def advantages(metadata):
        path = stepping.write_records(tmp_path / "part.parquet", rows, metadata)
        return stepping.read_batch([path], LIMITS, config, 0, 1, tiny.CPU)[0].advantages[::2].tolist()

    assert advantages({"reward_weights": {"wide": 1, "narrow": -2}}) == approx([-1 - 2**0.5, 2**0.5, 1, 0, 0], abs=1e-4)
    for metadata in ({}, {"reward_weights": {"wide": 1}}):
        with pytest.raises(UserError, match=r"row 0: loss\.scale"):
            advantages(metadata)


def test_reading_allowed_sets_with_no_known_vocabulary_takes_little_memory(tmp_path):
    sets = [b"", rollouts.pack_allowed(bytes([0b1010]))]
    rollouts.write(tmp_path / "a.parquet", [rollouts.Sample([1, 3], 1, group_id=0, reward=0.0, allowed_sets=sets)])
    tracemalloc.start()
    (sample,) = rollouts.read(tmp_path / "a.parquet")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert list(sample.allowed_sets) == sets and peak < 1e8
