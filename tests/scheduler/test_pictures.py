"""Pictures in the engine, on poisoned memory, against transformers."""

import threading
from unittest import mock

import pytest
from msgspec.structs import replace

from plait.pictures.decoding import PictureFile
from tests.support.pictures import noise
from tests.support.viewer import Viewer

WORDS = "tell me what is on the screen now and what to do next " * 3


@pytest.fixture(scope="module")
def viewer(seeing):
    return Viewer(
        seeing, max_num_batched_tokens=50, speculative_tokens=2, host_cache_bytes=16 << 20
    )


def test_pictures_find_their_places_across_chunks_and_requests(viewer):
    first = viewer.chat(["look", noise(41, 23, 1)], max_tokens=20)
    adjacent = viewer.chat([noise(10, 50, 2), noise(3, 5, 3), "and", noise(130, 90, 4), WORDS])
    twice = viewer.chat([noise(20, 12, 5), "or", noise(20, 12, 5)])
    viewer.check(first, adjacent, twice)


def test_a_turn_encodes_only_its_new_picture(viewer):
    turns = [[noise(40, 40, seed)] for seed in (10, 11, 12)]
    assert viewer.encoded_by(turns[0]) == (1, 0)
    assert viewer.encoded_by(*turns[:2]) == (1, 64)  # which lies inside the first picture
    assert viewer.encoded_by(*turns) == (1, 192)


def test_pictures_of_one_size_share_no_hit_and_nor_do_salts(viewer):
    assert viewer.encoded_by([noise(48, 48, 20), WORDS]) == (1, 0)
    assert viewer.encoded_by([noise(48, 48, 21), WORDS]) == (1, 0)
    assert viewer.encoded_by([noise(48, 48, 20), WORDS]) == (0, 256)
    assert viewer.encoded_by([noise(48, 48, 20), WORDS], cache_salt="other") == (1, 0)


def test_a_forgotten_picture_is_decoded_from_its_file(viewer):
    viewer.encoded_by([noise(30, 30, 30)])
    viewer.engine.forget_cache()
    viewer.check(reply := viewer.chat([noise(30, 30, 30)]))
    assert not reply.request.pictures[0].pixels and viewer.encode.call_count == 2


def test_others_decode_while_the_engine_reads_a_file(viewer):
    viewer.encoded_by([noise(30, 30, 31)])
    viewer.engine.forget_cache()
    done, pixels = threading.Event(), PictureFile.pixels
    stream = viewer.chat([noise(8, 8, 32)])

    def slowly(file, wanted):
        done.wait(2)
        return pixels(file, wanted)

    with mock.patch.object(PictureFile, "pixels", slowly):
        again = viewer.chat([noise(30, 30, 31)])
        while not stream.finish_reason:
            viewer.step()
        waited = not again.tokens
        done.set()
        viewer.check(stream, again)
    assert waited


def test_a_hit_waits_for_the_picture_that_it_ends_in(viewer):
    picture = noise(68, 68, 40)
    viewer.encoded_by([picture])
    for seed in (41, 42, 43):  # these take its room
        viewer.encoded_by([noise(68, 68, seed)])
    assert viewer.encoded_by([picture], ["more"]) == (1, 256)


def test_a_hit_from_host_memory_covers_the_picture(viewer):
    viewer.encoded_by([noise(48, 48, 45), WORDS])
    hits = viewer.stats.host_hits
    viewer.evict()
    assert viewer.encoded_by([noise(48, 48, 46), WORDS]) == (1, 0)
    assert viewer.encoded_by([noise(48, 48, 45), WORDS]) == (0, 256)
    assert viewer.stats.host_hits == hits + 256


def test_others_decode_in_every_step_of_a_large_picture(viewer):
    stream = viewer.chat([noise(8, 8, 50)], max_tokens=40)
    while not stream.tokens:
        viewer.step()
    plans, plan = [], viewer.policy.plan
    large = viewer.chat([noise(68, 68, 51)])
    with mock.patch.object(viewer.policy, "plan", lambda: plans.append(plan()) or plans[-1]):
        viewer.check(stream, large)
    encoding = [each for each in plans if each.encodes]
    assert len(encoding) == 3 and all(each.decodes for each in encoding)


def test_more_pictures_than_there_is_room_for_take_turns(viewer):
    replies = [viewer.chat([noise(68, 68, seed)], max_tokens=2) for seed in range(60, 65)]
    held, room = viewer.engine.worker.pictures, viewer.policy.limits.encoder.cells

    def within_room():
        assert sum(map(len, held._rows.values())) + 17 * 17 * len(held._unfinished) <= room

    viewer.drain(within_room)
    viewer.check(*replies)


@pytest.mark.parametrize("steps", [2, 6, 11])
def test_preemption_at_any_point_changes_nothing(viewer, steps):
    reply = viewer.chat(["see", noise(68, 60, 70 + steps)], max_tokens=24)
    for _ in range(steps):
        viewer.step()
    viewer.policy.preempt(viewer.policy.running[0])
    viewer.check(reply)


def test_a_misplaced_picture_fails_only_its_request(viewer):
    good = viewer.chat([noise(8, 8, 80)])
    viewer.drain()
    viewer.engine.submit(replace(good.request, id=-1, prompt=good.request.prompt[:3]))
    (output,) = viewer.engine.step().outputs
    assert "inside the prompt" in output.error
