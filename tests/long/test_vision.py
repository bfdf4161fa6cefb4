"""The real SmolVLM-256M, against its own processor and plain `transformers`. And a whole campaign with images."""

import asyncio
import json
from base64 import b64decode

import numpy as np
import openai
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor

from campaign.models import fetch_model
from proxy.embedded.engine import EmbeddedEngine
from proxy.recorder import Recorder
from proxy.rendering.load import load_renderer
from proxy.responder import Sampling
from proxy.tokens import TokenResponder
from tests.actors.test_job import AGENT, write_campaign
from tests.jobs import arborl, exported
from tests.learner.test_images import gradient_error, plainly
from tests.records import rollout
from tests.vision import file_of, picture, plain_logprobs, save_vision_model
from trees.images import Picture
from trees.messages import Message

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def screen(word):
    image = Image.new("RGB", (160, 210), "white")
    ImageDraw.Draw(image).text((20, 80), word, "black", ImageFont.load_default(36))
    return Picture.of(file_of(image))


def test_prompts_are_those_of_the_models_own_processor():
    model = fetch_model(MODEL)
    renderer, processor = load_renderer(model), AutoProcessor.from_pretrained(model.path)
    for image, side, tokens in ((screen("cat"), 512, 64), (picture(0, 1000, 400), 1024, 3 * 64)):
        prompt = renderer.render([Message.of("user", ["Look:", image, "What is it?"])], [])
        parts = [{"type": "text", "text": "Look:"}, {"type": "image"}, {"type": "text", "text": "What is it?"}]
        text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
        assert prompt.ids.tolist() == processor([image.pixels()], text, size={"longest_edge": side}).input_ids[0]
        assert len(prompt.images[0].places) == tokens


async def test_it_reads_screens_and_its_log_probabilities_and_gradients_are_exact(tmp_path, monkeypatch):
    monkeypatch.setattr("trees.vision.tower.FOLDER", tmp_path)
    model = fetch_model(MODEL, context_length=1024, precision="float32")
    engine = EmbeddedEngine.load(model, 1024)

    async def play(number, words):
        access, messages = await recorder.open(str(number)), []
        async with openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{access.port}/v1", api_key=access.key) as client:
            for word in words:
                messages.append(Message("user", "What word is written?", images=(screen(word),)).as_openai())
                messages.append((await client.chat.completions.create(model="m", messages=messages)).choices[0].message)
        return rollout(number, (await recorder.close(access.key)).calls)

    async with Recorder(TokenResponder(load_renderer(model), engine, Sampling(0.7, 12, 1024))) as recorder:
        rollouts = await asyncio.gather(play(0, ["house"]), play(1, ["tiger"]), play(3, ["house", "tiger"]))
    print("replies:", [[call.reply.content for call in one.calls] for one in rollouts])
    assert "house" in rollouts[0].calls[0].reply.content.lower()
    assert "tiger" in rollouts[1].calls[0].reply.content.lower()
    assert engine.sampler.policy.tower.encoded == 2
    assert rollouts[2].calls[1].shared_tokens == rollouts[2].calls[0].length

    plain, calls = AutoModelForImageTextToText.from_pretrained(model.path, dtype="float32"), rollouts[2].calls
    gap = np.abs(np.concatenate([call.logprobs for call in calls]) - plainly(plain, calls).detach().numpy()).max()
    print("largest gap:", gap, "gradient error:", error := gradient_error(model, rollouts))
    assert gap < 1e-3 and error < 1e-3


def test_a_campaign_with_images_trains_and_its_export_can_be_replayed(tmp_path):
    save_vision_model(write_campaign(tmp_path) / "seeing", "idefics3")
    first, second = (Message("user", "Look.", images=(picture(seed, 40, 20),)).as_openai() for seed in (0, 1))
    agent = AGENT.replace('{"role": "user", "content": "More."}', repr(second))
    (tmp_path / "agent.py").write_text(agent.replace("for _ in", f"messages.append({first})\nfor _ in"))
    arborl(tmp_path, "train", "c.yaml", "model=seeing", "steps=2", "max_new_tokens=4", "max_staleness=0", seconds=900)

    rollouts = exported(tmp_path)
    assert {one["outcome"] for one in rollouts} == {"completed"}
    assert "[image 40x20 " in arborl(tmp_path, "show", "run")
    arborl(tmp_path, "report", "run")
    # `transformers` cannot read a placeholder that the model sampled itself.
    token = json.loads((tmp_path / "seeing/config.json").read_text())["image_token_id"]
    scored = (one for one in rollouts if one["split"] == "eval" and one["step"] == 2)
    last = next(one for one in scored if all(token not in call["output_ids"] for call in one["calls"]))
    call, plain = (
        last["calls"][1],
        AutoModelForImageTextToText.from_pretrained(tmp_path / "run/checkpoints/step-000002"),
    )
    parts = [part for m in call["messages"] if isinstance(m["content"], list) for part in m["content"]]
    pictures = [Picture.of(b64decode(last["images"][p["image"]].partition(",")[2])) for p in parts if "image" in p]
    assert pictures == [picture(0, 40, 20), picture(1, 40, 20)]
    expected = plain_logprobs(plain, call["prompt_ids"], call["output_ids"], pictures, 0.8)
    np.testing.assert_allclose(call["logprobs"], expected.detach(), atol=1e-4)
