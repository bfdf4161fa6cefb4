"""One question of a benchmark, in the form that ClawGUI gives all six and that we write predictions in."""

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    PositiveInt,
    Tag,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from campaign.grounding.replies import Action, action_of
from trees.sections import AnyCase, OneOrMany

Box = tuple[float, float, float, float]
BoxType = Annotated[Literal["bbox", "polygon", "refusal"], AnyCase]
Extent = tuple[PositiveInt, PositiveInt]
Answer = Annotated[
    Annotated[list[float], Tag("corners")] | Annotated[dict[str, Any], Tag("action")],  # corners are in pixels
    Discriminator(lambda answer: "action" if isinstance(answer, dict) else "corners"),
]

POINTED = ("click", "long_press")
ACTIONS = (*POINTED, "type", "scroll", "button_press", "open_app", "wait", "status")
_BOXES = TypeAdapter(list[Box])


class Fields(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)


class Item(Fields):
    """Further fields are kept. Among them are the labels that the table is sliced by."""

    id: str = ""
    question: str
    answer: Answer = Field(default_factory=list)
    box_type: BoxType = "bbox"
    image: str
    image_size: Extent | None = None
    system_prompt: Annotated[list[str], OneOrMany] = Field(default_factory=list)
    prediction: str | None = None
    frame: Extent | None = None  # what the prediction's coordinates are out of

    @model_validator(mode="after")
    def _can_be_judged(self) -> "Item":
        if isinstance(self.answer, dict):
            action = action_of(self.answer)
            if not action or action.kind not in ACTIONS or (action.kind in POINTED and not action.point):
                raise ValueError(f"answer: an action is one of {', '.join(ACTIONS)}, and a click has a point")
            try:
                self.boxes()
            except ValidationError:
                raise ValueError("answer: candidate_bbox is a list of boxes, of 4 numbers each") from None
        elif self.box_type == "bbox" and len(self.answer) != 4:
            raise ValueError(f"a box has 4 numbers, not {len(self.answer)}")
        elif self.box_type == "polygon" and (len(self.answer) < 6 or len(self.answer) % 2):
            raise ValueError(f"a polygon has an x and a y for 3 corners or more, not {len(self.answer)} numbers")
        return self

    def action(self) -> Action | None:
        """Its point is in pixels beside an `action_type`, and else out of 1000."""
        return action_of(self.answer) if isinstance(self.answer, dict) else None

    def boxes(self) -> list[Box]:
        given = self.answer.get("candidate_bbox") or [] if isinstance(self.answer, dict) else [self.answer]
        return _BOXES.validate_python(given)
