"""Pictures through each API, in each kind of file, and against the recorded outputs."""

import base64
import io
import shutil
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file

import plait
from plait.errors import PlaitError, RequestError
from plait.model.loading.source import ModelSource
from plait.options import EngineOptions
from plait.pictures.decoding import data_url
from plait.pictures.format import PictureFormat
from plait.server.schemas import limits
from tests.support.pictures import (
    PLACEHOLDER,
    encoded,
    noise,
    part,
    recorded_chats,
    reference_logprobs,
    user,
    without_tower,
)
from tests.support.serving import scripted, serving

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
PICTURE = noise(24, 16)  # of 6 x 4 cells, so it is not resized
SHOWN = "<|vision_start|>" + "<|image_pad|>" * 24 + "<|vision_end|>"


@pytest.fixture(scope="module")
def server(seeing):
    with scripted(seeing, limit_mm_per_prompt={"image": 3}) as server:
        server.say("ok")
        yield server


def with_url(url):
    content = [{"type": "image_url", "image_url": {"url": url}}]
    return {"messages": [{"role": "user", "content": content}]}


def seen(server, url):
    """What the engine is given of a picture."""
    server.ok(CHAT, with_url(url) | {"cache_salt": str(len(server.engine.requests))})
    (picture,) = server.engine.requests[-1].pictures
    assert (picture.grid[0] > picture.grid[1]) == (picture.size[0] > picture.size[1])
    return np.frombuffer(picture.pixels, np.uint8).reshape(*picture.size, 3)


def refusal(server, body, path=CHAT):
    response = server.post(path, body)
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def test_every_api_shows_and_counts_the_same_picture(server):
    data = encoded(PICTURE)
    chat = {"messages": [user("a", PICTURE, "b")]}
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    content = [{"type": "text", "text": "a"}, block, {"type": "text", "text": "b"}]
    messages = {"messages": [{"role": "user", "content": content}], "max_tokens": 5}
    item = {"type": "input_image", "image_url": f"data:image/png;base64,{data}"}
    responses = {"input": [{"role": "user", "content": [content[0], item, content[2]]}]}

    counts = [server.ok(CHAT, chat)["usage"]["prompt_tokens"]]
    counts.append(server.ok(MESSAGES, messages)["usage"]["input_tokens"])
    counts.append((stored := server.ok(RESPONSES, responses))["usage"]["input_tokens"])
    counts.append(server.ok(f"{MESSAGES}/count_tokens", messages)["input_tokens"])
    prompt = server.ok("/tokenize", chat)["tokens"]
    assert counts == [len(prompt)] * 4 and f"a{SHOWN}b" in server.prompt()
    for request in server.engine.requests[-3:]:
        (picture,) = request.pictures
        assert request.prompt == prompt and picture.start == prompt.index(PLACEHOLDER)

    server.ok(RESPONSES, {"input": "more", "previous_response_id": stored["id"]})
    assert server.engine.requests[-1].pictures[0].digest == picture.digest


def test_a_tools_picture_is_shown_and_its_video_is_named(server):
    block = {"type": "image", "source": {"type": "base64", "data": encoded(PICTURE)}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [block]}
    server.ok(MESSAGES, {"messages": [{"role": "user", "content": [result]}], "max_tokens": 5})
    assert SHOWN in server.prompt()
    output = [{"type": "input_image", "image_url": encoded(PICTURE)}]
    item = {"type": "function_call_output", "call_id": "1", "output": output}
    server.ok(RESPONSES, {"input": [item]})
    assert SHOWN in server.prompt()
    content = [part(PICTURE), {"type": "video_url"}]
    server.ok(CHAT, {"messages": [{"role": "tool", "content": content}]})
    assert f"{SHOWN}[A video was not shown" in server.prompt()


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("http://127.0.0.1:1/a.png", "should be a data URL"),
        (encoded(PICTURE, "BMP"), "is not a PNG"),
        (encoded(noise(402, 2)), "is 402 x 2"),
        (encoded(noise(24, 16, 9))[:400], "is a damaged file"),
    ],
    ids=["url", "bmp", "elongated", "cut short"],
)
def test_a_tools_faulty_picture_does_not_end_the_conversation(server, url, problem):
    content = [*with_url(url)["messages"][0]["content"], part(PICTURE)]
    body = {"messages": [user("look"), {"role": "tool", "content": content}]}
    first, again = (server.ok(CHAT, body | {"return_prompt_text": True}) for _ in range(2))
    assert f"[An image was not shown: it {problem}" in first["prompt_text"] == again["prompt_text"]
    request = server.engine.requests[-2]
    assert [each.start for each in request.pictures] == [request.prompt.index(PLACEHOLDER)]
    assert server.ok("/tokenize", body)["tokens"] == request.prompt
    assert problem in refusal(server, with_url(url))


def test_responses_shows_an_assistants_picture_and_names_a_bad_ones_place(server):
    def item(role, url):
        content = [{"type": "input_text", "text": "a"}, {"type": "input_image", "image_url": url}]
        return {"role": role, "content": content}

    stored = server.ok(RESPONSES, {"input": [user("hi"), item("assistant", encoded(PICTURE))]})
    assert f"assistant\na{SHOWN}" in server.prompt()
    body = {"input": [user("hi"), item("user", None)], "previous_response_id": stored["id"]}
    assert refusal(server, body, RESPONSES).startswith("input[1].content[1]: the image")


def test_responses_takes_a_url_in_chats_spelling(server):
    content = [part(PICTURE) | {"type": "input_image"}]
    server.ok(RESPONSES, {"input": [{"role": "user", "content": content}]})
    assert SHOWN in server.prompt()


def test_an_echo_does_not_say_that_a_shown_picture_was_left_out(server):
    messages = [user("hi"), user("a", PICTURE, "b") | {"role": "assistant"}]
    reply = server.ok(CHAT, {"messages": messages, "echo": True})
    assert SHOWN in server.prompt() and reply["choices"][0]["message"]["content"] == "abok"


def test_given_token_ids_do_not_displace_a_picture(seeing):
    with scripted(seeing, enable_prompt_token_ids=True) as server:
        given = {"kv_transfer_params": {"prompt_token_ids": [9] * 80}}
        server.ok(CHAT, {"messages": [user(PICTURE)], **given})
        assert SHOWN in server.prompt()


def test_a_requests_own_size_is_refused_and_not_ignored(server):
    sized = {"mm_processor_kwargs": {"max_pixels": 64}}
    assert "--mm-processor-kwargs" in refusal(server, {"messages": [user(PICTURE)], **sized})
    server.ok(CHAT, {"messages": [user("hi")], **sized})
    server.ok(CHAT, {"messages": [user(PICTURE)], "mm_processor_kwargs": {"fps": 2}})


def test_a_large_colour_profile_does_not_spoil_an_image_of_pillows(server):
    image = PICTURE.convert("CMYK")
    image.info["icc_profile"] = bytes(1_800_000)
    assert np.array_equal(seen(server, data_url(image)), image.convert("RGB"))


def test_a_written_placeholder_stands_for_no_picture(server):
    server.ok(CHAT, {"messages": [user("<|image_pad|>", PICTURE)]})
    request = server.engine.requests[-1]
    assert request.pictures[0].start == request.prompt.index(PLACEHOLDER) + 2
    assert request.prompt.count(PLACEHOLDER) == 25


def test_snapshot_hints_count_the_cells(server):
    server.ok(CHAT, {"messages": [user(PICTURE, "a", PICTURE)]})
    request = server.engine.requests[-1]
    rest = request.prompt[request.snapshot_hints[-1] :]
    assert server.tokenizer.decode(rest) == "<|im_start|>assistant\n"


def test_only_a_new_pictures_first_choice_brings_pixels(server):
    server.ok(CHAT, {"messages": [user(noise(8, 8, 1))], "n": 2})
    server.ok(CHAT, {"messages": [user(noise(8, 8, 1)), user(noise(8, 8, 2))]})
    brought = [[bool(p.pixels) for p in each.pictures] for each in server.engine.requests[-3:]]
    assert brought == [[True], [False], [False, True]]


def half_clear(mode):
    image = PICTURE.convert(mode)
    image.putalpha(noise(24, 16, 1).convert("L"))
    return image


@pytest.mark.parametrize(
    ("image", "format", "options"),
    [
        (PICTURE, "JPEG", {"progressive": True}),
        (PICTURE, "WEBP", {}),
        (PICTURE, "GIF", {"save_all": True, "append_images": [noise(24, 16, 1)]}),
        (PICTURE, "MPO", {"save_all": True, "append_images": [noise(24, 16, 1)]}),
        (PICTURE.convert("CMYK"), "JPEG", {}),
        (PICTURE.convert("L"), "JPEG", {}),
        (PICTURE.convert("1"), "PNG", {}),
        (PICTURE.convert("RGBA"), "PNG", {}),
        (PICTURE.quantize(4), "PNG", {"transparency": 1}),
        (PICTURE.quantize(4), "GIF", {"transparency": 2}),
        (half_clear("RGB"), "PNG", {}),
        (half_clear("RGB"), "WEBP", {"lossless": True}),
        (half_clear("L"), "PNG", {}),
    ],
)
def test_a_file_gives_the_pixels_of_transformers_processor(server, image, format, options):
    from transformers.image_transforms import convert_to_rgb

    data = encoded(image, format, **options)
    opened = Image.open(io.BytesIO(base64.b64decode(data)))
    assert np.array_equal(seen(server, data), convert_to_rgb(opened, return_numpy=True))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_photo_stands_upright(server, format):
    from transformers.image_utils import load_image

    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        url = f"data:image/jpeg;base64,{encoded(PICTURE, format, exif=exif)}"
        assert np.array_equal(seen(server, url), load_image(url))


@pytest.mark.parametrize("format", ["PNG", "WEBP"])
def test_broken_exif_data_is_ignored(server, format):
    data = encoded(PICTURE, format, exif=b"Exif\0\0not a TIFF header", lossless=True)
    assert np.array_equal(seen(server, data), PICTURE)


def test_a_huge_picture_is_shrunk_before_it_crosses(server, monkeypatch):
    monkeypatch.setattr("plait.pictures.decoding.LARGEST_UNSHRUNK", 10_000)
    assert seen(server, encoded(noise(160, 120))).shape == (60, 80, 3)


def test_sixteen_bits_of_grey_keep_their_shades(server):
    grey = np.asarray(PICTURE.convert("L"))
    assert np.array_equal(
        seen(server, encoded(Image.fromarray(grey * np.uint16(257))))[..., 0], grey
    )


def test_base64_as_people_write_it(server):
    data = encoded(PICTURE)
    raw = base64.b64decode(data)
    for url in (
        data,
        f" data:image/jpg;base64,{data}\n",
        f"DATA:image/png;charset=utf-8;BASE64,{data.rstrip('=')}",
        "data:application/octet-stream;base64," + base64.encodebytes(raw).decode(),
        base64.encodebytes(raw).decode().replace("\n", "\r\n"),
        f"data:image/png;base64,{quote(data, safe='')}",
        base64.urlsafe_b64encode(raw).decode(),
    ):
        assert np.array_equal(seen(server, url), PICTURE)


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("http://127.0.0.1:1/a.png", "fetches no URL"),
        ("file:///a.png", "reads no path"),
        ("/home/me/a.png", "reads no path"),
        ("", "should be a data URL"),
        ("data:image/svg+xml,<svg/>", "not one of base64"),
        ("data:image/png;base64,é", "is not base64"),
        (f"data:image/png;base64,{encoded(PICTURE).encode()}", 'holds the character "\'"'),
        (f"data:;base64,data:;base64,{encoded(PICTURE)}", "holds the character ':'"),
        ("data:image/png;base64,", "is empty"),
        (encoded(PICTURE, "BMP"), "not a PNG, JPEG, WebP or GIF"),
        (encoded(PICTURE)[:400], "damaged"),
        (encoded(noise(402, 2)), "402 x 2"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_picture_is_refused_with_its_field(server, url, problem):
    message = refusal(server, with_url(url))
    assert message.startswith("messages[0].content[0]: ") and problem in message


def test_limits_are_checked_before_decoding(server, monkeypatch):
    broken = with_url(encoded(noise(100, 100))[:400])
    assert "limit is 3" in refusal(server, {"messages": broken["messages"] * 4})
    assert "2048" in refusal(server, {"messages": [*broken["messages"], user("1 " * 950)]})
    with monkeypatch.context() as patch:
        patch.setattr(limits, "PICTURES_BYTES", 799)
        assert "with n" in refusal(server, broken | {"n": 2})
    monkeypatch.setattr(limits, "ALL_PICTURES_PIXELS", 19_999)
    assert "in all" in refusal(server, {"messages": broken["messages"] * 2})
    monkeypatch.setattr(limits, "PICTURE_PIXELS", 9_999)
    assert "100 x 100" in refusal(server, broken)


def test_a_jpeg_of_endless_scans_is_refused(server):
    file = base64.b64decode(encoded(PICTURE, "JPEG", progressive=True))
    last = file.rindex(b"\xff\xda")
    long = file[:last] + file[last:-2] * 100 + file[-2:]
    assert "100 scans" in refusal(server, with_url(base64.b64encode(long).decode()))


def test_what_cannot_be_shown_is_refused_by_name(server):
    for kind, noun in (("video_url", "video"), ("input_audio", "audio"), ("file", "file")):
        assert noun in refusal(
            server, {"messages": [{"role": "user", "content": [{"type": kind}]}]}
        )
    assert "system" in refusal(server, {"messages": [user(PICTURE) | {"role": "system"}]})
    assert "images" in refusal(server, {"messages": [user(PICTURE)], "truncate_prompt_tokens": 9})


def test_sizes_are_transformers_and_within_the_engines_bound():
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    rng = np.random.default_rng(0)
    for least, most in ((2**16, 2**24), (2**20, 2**20), (1024, 4096)):
        format = PictureFormat(
            opening=(), placeholder=0, closing=(), cell=32, min_pixels=least, max_pixels=most
        )
        for size in np.exp(rng.uniform(0, 9, (2000, 2))).astype(int).tolist():
            if max(size) <= 200 * min(size):
                rows, columns = format.grid(size)
                assert (32 * rows, 32 * columns) == smart_resize(*size, 32, least, most)
                assert rows * columns <= format.most_cells


def test_the_flags_set_the_pixel_limits(seeing):
    def limits_of(**kwargs):
        found = ModelSource.open(EngineOptions(str(seeing), mm_processor_kwargs=kwargs)).pictures
        return found.min_pixels, found.max_pixels

    assert limits_of(max_pixels=32, fps=2) == (32, 32)
    assert limits_of(size={"shortest_edge": 100, "longest_edge": 900}) == (100, 900)
    for wrong in ({"min_pixels": 99, "max_pixels": 98}, {"max_pixels": "1k"}, {"crop": 1}):
        with pytest.raises(PlaitError, match="--mm-processor-kwargs"):
            limits_of(**wrong)


@pytest.mark.parametrize(
    ("options", "change", "reason"),
    [
        ({"language_model_only": True}, None, "--language-model-only"),
        ({"limit_mm_per_prompt": '{"image": 0}'}, None, "--limit-mm-per-prompt"),
        ({}, lambda folder: (folder / "preprocessor_config.json").unlink(), "preprocessor_config"),
        ({}, without_tower, "log says why"),
    ],
)
def test_a_model_that_cannot_see_serves_text_and_says_why(
    seeing, tmp_path, options, change, reason
):
    folder = shutil.copytree(seeing, tmp_path / "model")
    if change:
        change(folder)
    with plait.LLM(folder, device="cpu", kv_cache_memory_bytes=1 << 22, **options) as llm:
        assert llm.chat([user("hi")], plait.SamplingParams(max_tokens=1))[0].outputs[0].token_ids
        with pytest.raises(RequestError, match=reason):
            llm.chat([user(PICTURE)])


def test_llm_takes_an_image_of_pillows(seeing):
    params = plait.SamplingParams(max_tokens=4, temperature=0, logprobs=0)
    given = {"role": "user", "content": [{"type": "image_pil", "image_pil": PICTURE}]}
    with plait.LLM(seeing, device="cpu", kv_cache_memory_bytes=1 << 22) as llm:
        results = llm.chat([[given], [user(PICTURE)], [user(ImageOps.flip(PICTURE))]], params)
    first, same, other = (each.outputs[0].cumulative_logprob for each in results)
    assert first == pytest.approx(same, abs=1e-4) and first != pytest.approx(other, abs=1e-4)


def test_new_weights_reach_the_tower_and_its_cache(seeing, tmp_path):
    folder = shutil.copytree(seeing, tmp_path / "new")
    tensors = load_file(folder / "model.safetensors")
    new = {name: tensor.flip(0) for name, tensor in tensors.items() if ".visual." in name}
    save_file(tensors | new, folder / "model.safetensors", {"format": "pt"})

    def score(llm):
        params = plait.SamplingParams(max_tokens=4, temperature=0, logprobs=0)
        return llm.chat([user(PICTURE)], params)[0].outputs[0].cumulative_logprob

    options = {"device": "cpu", "kv_cache_memory_bytes": 1 << 22}
    with plait.LLM(seeing, **options) as llm, plait.LLM(folder, **options) as fresh:
        before = score(llm)
        llm.update_weights(new.items())
        assert score(llm) == score(fresh) != before
        llm.sleep()
        llm.wake_up()
        llm.update_weights_from_disk(str(seeing))
        assert score(llm) == before


LAYOUTS = [
    "--speculative-tokens 0",
    "--max-num-batched-tokens 50 --speculative-tokens 3",
    "--max-num-batched-tokens 50 --speculative-tokens 2 --tensor-parallel-size 2",
    "--context-parallel-size 2",
    "--data-parallel-size 2 --enable-dp-attention",
]


def scored(server, messages, *, hit, **fields):
    """A greedy chat's prompt and output, and the logprob of each token after the first."""
    sampling = {"temperature": 0, "max_tokens": 20, "logprobs": True, "return_token_ids": True}
    reply = server.ok(CHAT, {"messages": messages, "prompt_logprobs": 0, **sampling, **fields})
    (choice,), prompt = reply["choices"], reply["prompt_token_ids"]
    assert bool(reply["usage"]["prompt_tokens_details"]["cached_tokens"]) == hit

    scores = zip(prompt[1:], reply["prompt_logprobs"][1:], strict=True)
    found = [score[str(token)]["logprob"] for token, score in scores]
    found += [each["logprob"] for each in choice["logprobs"]["content"]]
    return prompt, choice["token_ids"], found


@pytest.mark.slow
@pytest.mark.parametrize("flags", LAYOUTS)
def test_the_trained_checkpoint_gives_its_recorded_outputs(shared, flags):
    folder = shared / "checkpoints/qwen3.5-tiny"
    with serving(folder, "--device=cpu", "--dtype=float32", *flags.split()) as server:
        for case, messages in recorded_chats(folder):
            for hit in (False, True):
                prompt, output, found = scored(server, messages, hit=hit)
                assert (prompt, output) == (case["prompt"], case["greedy"])
                assert found == pytest.approx(case["logprobs"], abs=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("flags", LAYOUTS[2:])
def test_a_random_checkpoint_gives_transformers_outputs_on_two_ranks(seeing, flags):
    images = [noise(61, 43, 1), noise(10, 50, 2)]
    messages = [user("look", images[0], "and", images[1], "what is open")]
    fields = {"ignore_eos": True, "logit_bias": {PLACEHOLDER: -100}}
    with serving(seeing, "--device=cpu", "--dtype=float32", *flags.split()) as server:
        for hit in (False, True):
            prompt, output, found = scored(server, messages, hit=hit, **fields)
            wanted = reference_logprobs(seeing, prompt + output, images)
            assert len(output) == 20 and found == pytest.approx(wanted, abs=2e-4)
