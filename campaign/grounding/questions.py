"""What the model is asked."""

from dataclasses import astuple, dataclass

from campaign.grounding.benchmarks import BENCHMARKS
from campaign.grounding.coordinates import Size
from campaign.grounding.items import Item
from campaign.grounding.settings import SLOT, GroundSettings
from trees.lineage import digest

# No point is spelt out, since small models repeat it.
AXES = "x runs from 0 at the left to {width} at the right, and y from 0 at the top to {height} at the bottom.\n"
WHERE = f"Where on this screen would you click for this instruction?\n{SLOT}\nAnswer with one point, (x, y)."
OR_REFUSE = " If there is no such place, answer (-1, -1)."
WHAT = f"""You are operating the phone in this screenshot.
{SLOT}
Answer with the next action, as one of these JSON objects:
{{"action": "click", "coordinate": [x, y]}}
{{"action": "long_press", "coordinate": [x, y]}}
{{"action": "type", "text": "..."}}
{{"action": "scroll", "direction": "down"}} to see what lies below; or up, left, right
{{"action": "open_app", "app": "..."}}
{{"action": "button_press", "type": "back"}} or home
{{"action": "wait"}}
{{"action": "terminate"}} if the goal has been reached"""


@dataclass(frozen=True)
class Question:
    """All that decides a reply, so that a saved one is never taken for the reply to something else."""

    model: str
    system: str
    text: str
    image: str
    image_bytes: int
    resized: Size | None
    max_new_tokens: int

    @property
    def key(self) -> str:
        return digest(*map(str, astuple(self)))


def prompt_for(settings: GroundSettings, item: Item, frame: Size) -> str:
    """A record with a system prompt of its own has been worded for its model already."""
    if settings.prompt or item.system_prompt:
        template = settings.prompt or SLOT
    else:
        benchmark = BENCHMARKS[settings.benchmark]
        template = AXES + (WHAT if benchmark.acts else WHERE + OR_REFUSE * benchmark.refuses)
    return template.replace("{width}", str(frame[0])).replace("{height}", str(frame[1])).replace(SLOT, item.question)
