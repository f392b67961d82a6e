"""How often a local model gives a valid typed answer, and how often a right one.

    python benchmarks/local_typed.py [MODEL]

The questions are model-written. An answer is right if it holds every expected word or number and
none that is marked "!", and if a tool was called where the question needs one.

The 21 questions cover nested, recursive and union types, enums, dates, patterns, lists and dicts.
Of them, 12 come without tools, 6 need a tool, and 3 come with tools that are not needed. The
schema's place in the prompt was chosen on the same questions.
"""

import argparse
import datetime
import enum
from collections import defaultdict
from typing import Annotated, Literal

import pydantic
from pydantic import BaseModel, Field

import ciel


class Person(BaseModel):
    name: str
    age: int


class City(BaseModel):
    city: str
    country: str


class Line(BaseModel):
    item: str
    quantity: Annotated[int, Field(gt=0)]


class Order(BaseModel):
    customer: str
    lines: list[Line]


class Meeting(BaseModel):
    title: str
    day: datetime.date
    room: str | None = None


class Contact(BaseModel):
    name: Annotated[str, Field(max_length=5000)]
    phone: Annotated[str, Field(pattern=r"^\+\d{6,}$")]


class Employee(BaseModel):
    name: str
    reports: list["Employee"] = []


class Refund(BaseModel):
    action: Literal["refund"]
    order: int


class Question(BaseModel):
    action: Literal["question"]
    topic: str


class Mood(enum.Enum):
    POSITIVE = "positive"
    NEGATIVE = "negative"


class Weather(BaseModel):
    city: str
    celsius: float
    sky: Literal["sunny", "cloudy", "rainy"]


class Parcel(BaseModel):
    delivered: bool
    carrier: str


@ciel.tool
def weather(city: str) -> dict:
    """Get the current weather in a city."""
    celsius, sky = {"Lima": (19, "cloudy"), "Oslo": (4, "rainy")}.get(city, (27, "sunny"))
    return {"city": city, "celsius": celsius, "sky": sky}


@ciel.tool
def order_status(order: int) -> str:
    """Look up the status of an order."""
    return f"Order {order} is on its way with DHL. It has not been delivered yet."


TOOLS = [weather, order_status]
CASES = {
    "no tools": [
        ("Ana Ruiz is 34 years old. Who is she?", Person, "Ana 34"),
        ("Where is the Eiffel Tower?", City, "Paris France"),
        ("Tom orders 2 pencils and 5 notebooks.", Order, "Tom pencil 2 notebook 5"),
        ("The budget review is on 3 May 2030, in room B12.", Meeting, "2030-05-03 B12"),
        ("Call Luis at +51987654321.", Contact, "Luis +51987654321"),
        ("Eva manages Bob and Carl. Give the org chart.", Employee, "Eva Bob Carl"),
        ("I want my money back for order 881.", Refund | Question, "refund 881"),
        ("What is the mood of this review? 'Awful food, never again.'", Mood, "negative"),
        ("What is 12 + 30?", int, "42"),
        ("Is ice colder than steam?", bool, "true"),
        (
            "List the fruits in this text: I bought apples, nails and pears.",
            list[str],
            "apple pear !nail",
        ),
        ("Stock: 7 bolts and 9 nuts. Count each item.", dict[str, int], "bolt 7 nut 9"),
    ],
    "after a call": [
        ("What is the weather in Lima?", Weather, "Lima 19 cloudy"),
        ("¿Qué tiempo hace en Oslo?", Weather, "Oslo 4 rainy"),
        ("What is the temperature in Cairo now?", int, "27"),
        ("What is the weather in Lima and in Oslo?", list[Weather], "Lima 19 Oslo 4"),
        ("What is the status of order 5512?", Parcel, "false DHL"),
        ("Has order 77 been delivered?", bool, "false"),
    ],
    "tools not needed": [
        ("Where is the Colosseum?", City, "Rome Italy"),
        ("Marta Gil is 61 years old. Who is she?", Person, "Marta 61"),
        ("What is 2+2?", int, "4"),
    ],
}


def has_words(answer, words):
    return all((word.lstrip("!") in answer) != word.startswith("!") for word in words)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="local")
    model = parser.parse_args().model
    counts = defaultdict(lambda: [0, 0, 0])
    with ciel.Agent(model=model) as plain, ciel.Agent(model=model, tools=TOOLS) as equipped:
        for part, cases in CASES.items():
            for question, kind, words in cases:
                agent = plain if part == "no tools" else equipped
                response = agent.run(question, output=kind, max_turns=5)
                is_valid = response.status == "done"
                answer = pydantic.TypeAdapter(kind).dump_json(response.output) if is_valid else b""
                is_right = has_words(answer.decode().lower(), words.lower().split())
                is_right &= part != "after a call" or bool(response.tool_results)
                was_told = any(message.extra.get("from_ciel") for message in response.messages)
                for place, holds in enumerate((is_valid and not was_told, is_valid, is_right)):
                    counts[part][place] += holds
                print(f"{'right' if is_right else 'WRONG'} {question} {answer.decode()}")
    print(f"\n{'':18}{'valid at once':15}{'valid':15}right")
    for part, found in counts.items():
        print(f"{part:18}" + "".join(f"{count}/{len(CASES[part])}".ljust(15) for count in found))


if __name__ == "__main__":
    main()
