"""The real SmolVLM-256M, against its own processor and plain `transformers`. It is downloaded."""

import asyncio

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
from tests.learner.test_images import features, gradient_error, plainly  # noqa: F401
from tests.records import rollout
from tests.vision import file_of, picture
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


async def test_it_reads_screens_and_its_log_probabilities_and_gradients_are_exact():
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
