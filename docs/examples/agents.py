"""Twenty schemas and a tool loop through OpenAI's client. Every reply waits for its audit.

spellproof-validator local --chat-template docs/examples/hermes.jinja
OPENAI_BASE_URL=http://127.0.0.1:8000/v1 OPENAI_API_KEY=KEY python docs/examples/agents.py
"""

import asyncio
import datetime
import enum
import ipaddress
import uuid
from typing import Annotated, Literal

import openai
from pydantic import BaseModel, Field, create_model

# A small model rambles unless its strings and numbers are bounded.
Word = Annotated[str, Field(max_length=16)]
Small = Annotated[int, Field(ge=0, le=120)]


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: Small


class Dog(BaseModel):
    kind: Literal["dog"]
    barks: bool


class Link(BaseModel):
    n: Annotated[int, Field(ge=0, le=9)]
    next: "Link | None"


class Weather(BaseModel):
    """Gives the weather in a city."""

    city: Word


SHAPES = {
    "Capital of France?": {"city": Word},
    "Ann is 31. Who, and how old?": {"name": Word, "age": Small},
    "Is ice cold?": {"answer": bool},
    "What is 2 + 3?": {"sum": int},
    "What is half of 1?": {"half": Annotated[float, Field(ge=0, le=1, multiple_of=0.25)]},
    "What colour is grass?": {"colour": Colour},
    "Mood of 'I love it'?": {"mood": Literal["good", "bad", "mixed"]},
    "Name two fruits.": {"fruits": Annotated[list[Word], Field(min_length=2, max_length=2)]},
    "List small primes.": {"primes": Annotated[list[Small], Field(max_length=4)]},
    "Bo's middle name, if any?": {"middle": Word | None},
    "Describe a cat.": {"cat": Cat},
    "Describe a pet.": {"pet": Cat | Dog},
    "Describe some dogs.": {"dogs": Annotated[list[Dog], Field(min_length=1, max_length=2)]},
    "A list of one link, whose next is null.": {"head": Link},
    "When was the first Moon landing?": {"day": datetime.date},
    "Make up an id.": {"id": uuid.UUID},
    "Make up an address.": {"ip": ipaddress.IPv4Address},
    "Make up a flight number.": {"flight": Annotated[str, Field(pattern=r"^[A-Z]{2}[0-9]{3}$")]},
    "Give a point.": {"point": tuple[Small, Small]},
    "東京の天気は?": {"天気": Literal["晴れ", "雨"]},
}


async def main() -> None:
    client = openai.AsyncOpenAI(max_retries=0, timeout=900)
    model = (await client.models.list()).data[0].id
    common = {"model": model, "temperature": 0, "extra_body": {"audit_first": True}}
    at_once = asyncio.Semaphore(8)

    async def parse(question: str, fields: dict) -> None:
        shape = create_model("Answer", **fields)
        async with at_once:
            reply = await client.chat.completions.parse(
                messages=[{"role": "user", "content": f"{question} Answer in JSON."}],
                response_format=shape,
                max_tokens=96,
                **common,
            )
        assert isinstance(reply.choices[0].message.parsed, shape)
        print(question, reply.choices[0].message.content)

    await asyncio.gather(*map(parse, SHAPES, SHAPES.values()))

    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    common |= {"tools": [openai.pydantic_function_tool(Weather)], "max_tokens": 48}
    reply = await client.chat.completions.parse(
        messages=messages, tool_choice="required", parallel_tool_calls=False, **common
    )
    [call] = reply.choices[0].message.tool_calls
    print(call.function.name, call.function.parsed_arguments)
    result = {"role": "tool", "tool_call_id": call.id, "content": "Snow, -4 degrees."}
    messages += [reply.choices[0].message, result]
    reply = await client.chat.completions.create(messages=messages, **common)
    print(reply.choices[0].message.content)


if __name__ == "__main__":
    asyncio.run(main())
