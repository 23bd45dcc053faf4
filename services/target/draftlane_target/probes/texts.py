"""The probes' prompts, written by a language model for this project."""

from tokenizers import Tokenizer

from draftlane_proto.errors import DraftlaneError
from draftlane_runtime.model import Model

PROMPTS = (
    "The capital of Australia is",
    "Once upon a time, in a village by the sea, there lived",
    "def fibonacci(n):\n    if n <",
    "The three primary colours are red,",
    "She opened the door and saw",
    "In 1969, the first people to walk on the",
    "To make a good cup of tea, first",
    "The weather tomorrow will probably be",
    "SELECT name, age FROM users WHERE",
    "Water boils at a temperature of",
    "My favourite thing about winter is",
    "The opposite of generous is",
)
UNRELATED = (
    "The committee met on Thursday to review the budget for the harbour wall, and after three hours of argument about "
    "granite, concrete and the price of diesel, it agreed only that the matter should be taken up again in"
)
CONTEXT = (
    "Support ticket 4172, opened on Monday by email.\n\n"
    "Hello. Three weeks ago I ordered a blue electric kettle and two glass mugs from your online shop, and I paid by "
    "credit card. The parcel was due on the fourth of March, but it arrived nine days late, and the courier left it "
    "outside in the rain without ringing the bell. When I opened the box, one of the mugs was cracked from the rim to "
    "the handle. The other mug is fine. The kettle looked undamaged, so I filled it and switched it on. It heated the "
    "water once, then made a clicking noise, and it has not worked since. There was no smoke, and nobody was hurt.\n\n"
    "I telephoned your help line twice last week. The first time I waited for forty minutes and gave up. The second "
    "time a polite agent promised to send a return label, which has still not come. I have been a customer for six "
    "years, and I have never had a problem before, so I am disappointed rather than angry.\n\n"
    "I do not want a replacement, because I have already bought another kettle in town. Please refund the full price "
    "of the kettle and the broken mug to the same card. I have attached two photographs and the receipt. I would "
    "prefer a reply by email, before Friday if possible, as I am travelling next week. Thank you."
)
_YES_NO = "yes", "no"
# The first four differ most in length, and are the tree probe's fields.
QUESTIONS = (
    ("Urgent?", _YES_NO),
    ("What does the customer want?", ("refund", "replacement", "repair")),
    ("Which team should deal with this ticket first, given all that it says?", ("billing", "delivery", "sales")),
    ("By which means would the customer like to be answered?", ("email", "phone", "post")),
    ("Was the parcel late?", _YES_NO),
    ("Was anybody hurt?", _YES_NO),
    ("What colour is the kettle?", ("blue", "red", "black")),
    ("How many mugs broke?", ("one", "two", "three")),
    ("How did the customer pay?", ("credit card", "gift card", "cash")),
    ("Is a receipt attached?", _YES_NO),
    ("How does the customer feel?", ("disappointed", "angry", "pleased")),
    ("Does the kettle work?", _YES_NO),
    ("Has the return label come?", _YES_NO),
    ("Is this a new customer?", _YES_NO),
    ("In which month was it due?", ("March", "May", "June")),
    ("Did the customer telephone?", _YES_NO),
)


class Texts:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._tokenizer = Tokenizer.from_buffer(model.vocabulary.tokenizer_json)

    def encode(self, text: str, *, first: bool = False) -> tuple[int, ...]:
        return tuple(self._tokenizer.encode(text, add_special_tokens=first).ids)

    def start(self) -> tuple[int, ...]:
        """What the tokenizer puts before any text."""
        encoding = self._tokenizer.encode("a")
        return tuple(encoding.ids[: encoding.special_tokens_mask.index(0)])

    def spell(self, token: int) -> str:
        return str(self._tokenizer.decode([token], skip_special_tokens=False))

    def context(self) -> tuple[int, ...]:
        tokens = self.encode(CONTEXT, first=True)
        if (needed := len(tokens) + 128) > self._model.runner.max_context:
            raise DraftlaneError(f"this probe needs a context of {needed} tokens")
        return tokens

    def questions(self) -> list[tuple[tuple[int, ...], list[tuple[int, ...]]]]:
        """The tokens of each question, and of its candidates."""
        return [
            (self.encode(f"\n\nQuestion: {question}\nAnswer:"), [self.encode(f" {each}") for each in candidates])
            for question, candidates in QUESTIONS
        ]
