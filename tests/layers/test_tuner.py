import json
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from unittest import mock

import pytest

from plait.layers.kernels.tuning import tuner as tuning
from plait.layers.kernels.tuning.cache import TuningCache
from plait.layers.kernels.tuning.tuner import Tuner

triton = pytest.importorskip("triton")


class Config(NamedTuple):
    block: int


CANDIDATES = (Config(16), Config(32), Config(64))


@pytest.mark.parametrize(
    ("mode", "buckets"),
    [
        ("runtime", [1, 64, 64, 512, 4096]),
        ("100,1000", [100, 100, 1000, 1000, 1000]),
        ("off", [0] * 5),
    ],
)
def test_buckets(mode, buckets):
    assert [Tuner(mode).bucket(length) for length in (1, 100, 101, 1000, 5000)] == buckets


def tune(tuner, fastest):
    """Tunes each bucket in `fastest` against a stopwatch by which that block wins."""
    for bucket, block in fastest.items():
        stopwatch = mock.Mock(
            microseconds=lambda attempts, config, block=block: 1 + abs(config.block - block)
        )
        with mock.patch.object(tuning, "_Stopwatch", return_value=stopwatch), tuner.measuring():
            chosen(tuner, bucket)


def chosen(tuner, bucket, shape=(8,)):
    return tuner.run("kernel", shape, bucket, CANDIDATES, lambda config: config.block)


def test_each_bucket_keeps_its_winner_across_restarts(tmp_path):
    first = Tuner("runtime", TuningCache(tmp_path / "gpu.json"))
    tune(first, {128: 64, 256: 32})
    second = Tuner("runtime", TuningCache(tmp_path / "gpu.json"))
    tune(second, {128: 16, 256: 16})
    for tuner in (first, second):
        assert [
            chosen(tuner, 128),
            chosen(tuner, 256),
            chosen(tuner, 512),
            chosen(tuner, 128, (9,)),
        ] == [
            64,
            32,
            16,
            16,
        ]
    assert (first.measured, second.measured) == (2, 0)
    for untuned in ({"mode": "off"}, {"mode": "runtime", "deterministic": True}):
        assert chosen(Tuner(cache=TuningCache(tmp_path / "gpu.json"), **untuned), 128) == 16


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "",
        lambda text: "[]",
        lambda text: '{"format": 1, "entries": 3}',
        lambda text: text.replace('"format": 1', '"format": 99'),
        lambda text: text.replace("[64]", "[48]"),
    ],
)
def test_a_damaged_cache_is_tuned_again_and_mended(tmp_path, damage):
    path = tmp_path / "gpu.json"
    tune(Tuner("runtime", TuningCache(path)), {128: 64})
    path.write_text(damage(path.read_text()))
    tuner = Tuner("runtime", TuningCache(path))
    tune(tuner, {128: 32})
    assert chosen(tuner, 128) == chosen(Tuner("runtime", TuningCache(path)), 128) == 32


def test_concurrent_writers_lose_nothing(tmp_path):
    caches = [TuningCache(tmp_path / "gpu.json") for _ in range(16)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda index: caches[index].save({f"kernel {index}": [index]}), range(16)))
    stored = json.loads((tmp_path / "gpu.json").read_text())
    assert stored == {"format": 1, "entries": {f"kernel {index}": [index] for index in range(16)}}


def test_a_folder_that_cannot_be_written_only_warns(tmp_path, caplog):
    (tmp_path / "file").touch()
    tuner = Tuner("runtime", TuningCache(tmp_path / "file" / "gpu.json"))
    tune(tuner, {128: 64})
    assert chosen(tuner, 128) == 64 and "cannot be kept" in caplog.text


def test_without_a_bucket_the_default_is_taken_untimed():
    tuner = Tuner("runtime")
    tune(tuner, {0: 64, None: 32})
    assert (chosen(tuner, 0), chosen(tuner, None), tuner.measured) == (64, 16, 1)


def test_a_launch_is_repeated_only_while_measuring():
    tuner, launches = Tuner("runtime"), []

    def microseconds(attempts, config):
        attempts[0](config)
        return -config.block + 100

    tuner.run("kernel", (8,), 1, CANDIDATES, launches.append)
    with (
        mock.patch.object(tuning, "_Stopwatch", return_value=mock.Mock(microseconds=microseconds)),
        tuner.measuring(),
    ):
        tuner.run("kernel", (8,), 1, CANDIDATES, launches.append)
    assert launches == [Config(16), Config(16), *CANDIDATES]
    launches.clear()
    for bucket in (1, 2):  # the second was never tuned
        tuner.run("kernel", (8,), bucket, CANDIDATES, launches.append)
    assert launches == [Config(64), Config(16)]


def test_a_candidate_too_large_for_the_gpu_is_passed_over():
    def attempt(config):
        if config.block != 32:
            raise triton.OutOfResources(2, 1, "shared memory")
        return config

    assert Tuner().run("kernel", (8,), 1, CANDIDATES, attempt) == Config(32)
    with pytest.raises(triton.OutOfResources):
        Tuner().run("kernel", (8,), 1, CANDIDATES[::2], attempt)
