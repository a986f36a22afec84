"""Control messages between the steps of an engine that has requests."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from plait.scheduler.control import messages, sleep
from plait.scheduler.control.controller import Controller
from plait.scheduler.control.messages import Update
from tests.support.checkpoints import write_checkpoint
from tests.support.driver import TOLERANCE, Driver, random_tokens, values
from tests.support.reference import reference_logits
from tests.support.updates import copy_with, offer, old_and_new, trained, weights_in

PROMPT = random_tokens(300, 0)
UP = "backbone.layers.1.mixer.up_proj.weight"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return old_and_new(tmp_path_factory.mktemp("control"))


@pytest.fixture
def driver(folders, tmp_path):
    driver = Driver(folders[0], cache_dir=str(tmp_path / "cache"), max_num_batched_tokens=128)
    driver.controller = Controller(driver.engine)
    driver.act = driver.controller.act
    return driver


def test_nothing_cached_outlives_its_weights_and_a_running_request_changes_over(driver, folders):
    old, new = folders
    driver.run(PROMPT)
    assert driver.run(PROMPT).cached_tokens
    running = driver.submit(PROMPT, 10)
    scoring = driver.submit(random_tokens(900, 1), 1, prompt_logprobs=0)
    while len(running.tokens) < 3:
        driver.step()

    assert driver.act(messages.LoadCheckpoint(str(new))).version == "1"
    driver.step()
    before, driver.folder = len(running.tokens), new
    assert before < 10 and not scoring.outputs
    driver.drain()
    for folder, part in ((old, slice(before)), (new, slice(before, None))):
        logprobs = reference_logits(folder, PROMPT + running.tokens).log_softmax(1)
        wanted = logprobs[len(PROMPT) - 1 : -1][range(10), running.tokens].tolist()
        assert values(running.logprobs)[part] == pytest.approx(wanted[part], abs=TOLERANCE)
    driver.check(scoring, driver.run(PROMPT, prompt_logprobs=0))


def test_a_refused_update_leaves_the_old_weights_and_their_cache(driver, folders, tmp_path):
    driver.run(PROMPT)
    tensors = weights_in(folders[1])
    for wrong, message in (
        ({"backbone.layers.9.norm.weight": torch.ones(64)}, "unexpected: backbone.layers.9"),
        ({UP: torch.ones(64, 96)}, "is [64, 96], not [96, 64]"),
        ({UP: tensors[UP].int()}, "of the wrong type"),
    ):
        assert message in driver.controller.load_tensors(offer(tensors | wrong), Update()).error

    lacking = write_checkpoint(tmp_path / "lacking", hybrid_override_pattern="M-*")
    other = write_checkpoint(tmp_path / "other", layer_norm_epsilon=0.1)
    tied = write_checkpoint(tmp_path / "tied", tie_word_embeddings=True)
    empty = write_checkpoint(tmp_path / "empty")
    (empty / "model.safetensors").unlink()
    for folder, message in (
        (lacking, "missing: backbone.layers.3"),
        (other, "layer_norm_epsilon is 0.1"),
        (tied, "tie_word_embeddings is True"),
        (empty, "no safetensors"),
        (tmp_path / "absent", "does not exist"),
    ):
        status = driver.act(messages.LoadCheckpoint(str(folder)))
        assert message in status.error and status.version == "default" and not status.obstacle
    reply = driver.run(PROMPT)
    driver.check(reply)
    assert reply.cached_tokens


def test_an_update_that_breaks_off_stops_generation_until_it_is_repeated(
    driver, folders, monkeypatch
):
    monkeypatch.setattr("plait.scheduler.control.weights.MOST_BUILT_BYTES", 1)
    tensors = weights_in(folders[1])
    offered, running = offer(tensors), driver.submit(PROMPT, 50)
    driver.step()
    tensors["lm_head.weight"].mul_(1)  # as a generator does that uses one buffer for all
    assert "overwritten" in driver.controller.load_tensors(offered, Update()).error

    assert driver.controller.load_tensors(offer({UP: tensors[UP]}), Update()).broken
    late = driver.submit(PROMPT)
    driver.step()
    assert "mixture" in running.error and "mixture" in late.error

    assert not driver.controller.load_tensors(offer(tensors), Update(version="v")).obstacle
    driver.folder = folders[1]
    driver.check(driver.run(PROMPT))


@pytest.mark.parametrize("lost_after", [None, 20])
def test_a_broadcast_is_written_as_it_comes(driver, folders, monkeypatch, lost_after):
    tensors = weights_in(folders[1])

    def receive(specs):
        yield from list(tensors.values())[:lost_after]
        if lost_after:
            raise ConnectionError("the trainer has gone")

    control = "plait.scheduler.control"
    monkeypatch.setattr(f"{control}.weights.MOST_BUILT_BYTES", 1)
    monkeypatch.setattr(
        f"{control}.controller.Trainer", lambda *_: SimpleNamespace(receive=receive)
    )
    driver.act(messages.JoinTrainer("gloo", "", 0, 1, 2))
    assert driver.act(messages.StartUpdate()).updating
    shapes = [tuple(tensor.shape) for tensor in tensors.values()]
    status = driver.act(messages.Receive(list(tensors), ["float32"] * len(tensors), shapes))
    finished = driver.act(messages.FinishUpdate())
    if lost_after:
        assert "has gone" in status.error and finished.error and "mixture" in finished.obstacle
        finished = driver.act(messages.LoadCheckpoint(str(folders[1])))
    assert not finished.obstacle
    driver.folder = folders[1]
    driver.check(driver.run(PROMPT))


def test_requests_wait_out_a_pause_and_a_sleep_unless_they_are_aborted(driver, folders):
    kept, arena = driver.submit(PROMPT, 8), driver.engine.worker.runner.arena.blocks
    while not kept.tokens:
        driver.step()
    driver.act(messages.Pause())
    assert driver.act(messages.Sleep()).sleeping and not arena.untyped_storage().nbytes()
    assert driver.act(messages.Wake(("weights",))).sleeping
    assert driver.act(messages.Wake()).obstacle == "the engine is paused: resume it first"
    driver.step()
    assert not driver.engine.busy and kept.finish_reason is None
    arena.fill_(0xFF)
    driver.act(messages.Resume())
    driver.drain()
    driver.check(kept)

    aborted = driver.submit(PROMPT, 50)
    while not aborted.tokens:
        driver.step()
    unscored = driver.submit(PROMPT, 0, prompt_logprobs=0)
    driver.act(messages.Pause(abort=True))
    driver.step()
    assert aborted.finish_reason == "abort" and "aborted" in unscored.error
    driver.act(messages.Resume())
    driver.drain()


def test_waking_with_too_little_memory_leaves_the_engine_asleep(driver, monkeypatch, caplog):
    def out_of_memory(*_, **__):
        raise torch.OutOfMemoryError

    kept, worker = driver.submit(PROMPT, 8), driver.engine.worker
    driver.step()
    driver.act(messages.Sleep())
    for owner, name in ((sleep.Parked, "restore"), (worker, "capture_graphs")):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, out_of_memory)
            status = driver.act(messages.Wake())
        assert "ran out of memory" in status.error and status.sleeping
        assert not worker.runner.arena.blocks.untyped_storage().nbytes()

    assert "largest step" not in caplog.text
    monkeypatch.setattr(sleep.Sleeper, "_room", lambda _: 0)
    assert not driver.act(messages.Wake()).obstacle
    assert "largest step" in caplog.text
    driver.drain()
    driver.check(kept)


@pytest.mark.parametrize("ending", [None, RuntimeError("the capture was invalidated")])
def test_a_capture_that_fails_is_ended_and_keeps_its_own_error(driver, monkeypatch, ending):
    graph, runner = Mock(capture_end=Mock(side_effect=ending)), driver.engine.worker.runner
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(runner, "_on_side_stream", nullcontext)
    with pytest.raises(torch.OutOfMemoryError):
        runner.record(Mock(side_effect=torch.OutOfMemoryError))
    graph.capture_end.assert_called_once()


@pytest.mark.parametrize("way", ["folder", "tensors", "broadcast"])
def test_a_stored_copy_of_a_tied_head_follows_the_embedding(tmp_path, monkeypatch, way):
    first = write_checkpoint(tmp_path / "first", tie_word_embeddings=True)
    tensors = weights_in(first)
    assert "lm_head.weight" not in tensors
    copy = {"lm_head.weight": tensors["backbone.embeddings.weight"].clone()}
    driver, tensors = Driver(copy_with(first, tmp_path / "both", copy)), trained(tensors)
    driver.folder = copy_with(first, tmp_path / "new", tensors)
    controller = Controller(driver.engine)
    if way == "folder":
        controller.act(messages.LoadCheckpoint(str(driver.folder)))
    elif way == "tensors":
        controller.load_tensors(offer(tensors), Update())
    else:
        trainer = SimpleNamespace(receive=lambda specs: iter(tensors.values()))
        monkeypatch.setattr(controller, "_trainer", trainer)
        shapes = [tuple(tensor.shape) for tensor in tensors.values()]
        receive = messages.Receive(list(tensors), ["float32"] * len(tensors), shapes)
        for message in (messages.StartUpdate(), receive, messages.FinishUpdate()):
            controller.act(message)
    driver.check(driver.run(PROMPT[:40]))


def test_an_update_borrows_the_pool_when_there_is_no_other_room(driver, folders, monkeypatch):
    storage, sizes = driver.engine.worker.runner.arena.blocks.untyped_storage(), []

    def room(self):
        sizes.append(storage.nbytes())
        return 1000

    monkeypatch.setattr("plait.scheduler.control.weights.Weights._room", room)
    assert not driver.act(messages.LoadCheckpoint(str(folders[1]))).obstacle
    assert sizes == [storage.nbytes(), 0]
    driver.folder = folders[1]
    driver.check(driver.run(PROMPT))


def test_parked_tensors_and_their_views_come_back(monkeypatch):
    monkeypatch.setattr(sleep, "CHUNK_BYTES", 64)
    whole = torch.randn(7, 9)
    tensors = [whole, whole[2:, 3], torch.randn(5).half(), torch.empty(0), torch.arange(40)]
    wanted = [tensor.clone() for tensor in tensors]
    parked = sleep.Parked(tensors, keep=True)
    parked.free()
    assert not any(tensor.untyped_storage().nbytes() for tensor in tensors)
    parked.restore()
    assert all(map(torch.equal, tensors, wanted))
