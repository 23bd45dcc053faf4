"""Writes prompts for `draftlane train-head`. None is among the load test's, which a head is then judged on.

The chat prompts put made-up tasks to made-up subjects. The code prompts do too, or ask for the body of a function in
Python's standard library, from its signature and the start of its docstring.
"""

import ast
import json
import random
import sysconfig
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import typer

_TASKS = """
Explain {} to a beginner.
What should I know about {}?
Write a short story about {}.
Write a poem about {}.
Give me five tips about {}.
What are the arguments for and against {}?
Write an email to a friend about {}.
Describe the history of {}.
Why does {} matter?
Outline a short talk on {}.
How would you teach a child about {}?
Make a step-by-step plan for learning about {}.
You are a tour guide. Tell us about {}.
Write a blog post about {}.
What mistakes do people make with {}?
How does {} work?
Summarise the main ideas of {} in one paragraph.
Write a dialogue between two people who disagree about {}.
I am worried about {}. What would you advise?
What might {} be like in fifty years?
Write a formal letter to a newspaper about {}.
List three myths about {}, and correct them.
Suggest some questions to ask an expert on {}.
Write an advertisement for a course on {}.
"""
_PAIRED_TASKS = """
Compare {} with {}.
What is the difference between {} and {}?
How does {} affect {}?
Write a story that involves both {} and {}.
"""
_SUBJECTS = """
photosynthesis, saving money, the Roman Empire, electric cars, sleep, baking bread, volcanoes, remote teams,
black holes, learning a language, recycling, the stock market, camping, jazz, the human heart, online privacy, tides,
public speaking, ancient Egypt, solar power, owning a dog, machine learning, buying a house, earthquakes, meditation,
football, photography, the water cycle, democracy, healthy eating, cloud computing, the moon, moving abroad,
antibiotics, painting, magnets, starting a business, the migration of birds, nuclear energy, friendship,
a mountain village, taxes, swimming, robots, the internet, evolution, time travel, city transport, a wedding,
coral reefs, writing a novel, exercise, probability, the industrial revolution, a haunted house, customer service,
making pasta, studying for exams, a desert journey, chess, social media, gardening, the French Revolution, genetics,
insurance, classical music, rainforests, raising children, video games, the Cold War, gravity, coffee, job hunting,
theatre, the law of contracts, bridges, the weather, tourism, Greek myths, memory, retirement, farming, databases,
the immune system, poverty, sailing, fashion, geometry, libraries, the Renaissance, batteries, leadership, film making,
dinosaurs, marketing, a long train ride, bees, cryptography, volunteering, the Arctic, architecture, stress,
world trade, a lost letter, chemistry, cycling, ethics, space travel
"""
_CODE_TASKS = """
Write a Python function that {}.
Write a Python function that {}, and explain it.
Write a Python class with a method that {}.
Write tests for a Python function that {}.
Complete this Python function.\\n\\ndef solve(data: list) -> list:\\n    \"\"\"A function that {}.\"\"\"\\n
Complete this Python function.\\n\\ndef process(text: str, limit: int) -> str:\\n    \"\"\"A function that {}.\"\"\"\\n
Write an efficient Python function, with type hints, that {}.
"""
_CODE_SUBJECTS = """
reverses a string, finds the largest number in a list, checks whether a number is prime, sums even numbers,
removes duplicates from a list, reads a CSV file, computes a factorial, sorts people by age, counts vowels,
parses a date, finds the median, swaps keys and values in a dictionary, checks for a palindrome, walks a binary tree,
validates an email, computes Fibonacci numbers, splits a list into chunks, finds common items of two lists,
converts Celsius to Fahrenheit, finds the shortest path in a graph, capitalises each word,
computes a greatest common divisor, rotates a list, finds the longest word, implements a stack, computes a dot product,
filters out negative numbers, formats a price, finds two numbers with a given sum, retries a failed call,
computes the mean and variance, implements a queue, does a bubble sort, does a quicksort, reverses a linked list,
sums the digits of a number, lists all permutations, solves the knapsack problem, finds the second smallest number,
converts a number to binary, removes punctuation, checks for a leap year, multiplies two matrices,
finds a missing number, counts the islands in a grid, pads a string, finds the prime factors,
computes compound interest, merges two dictionaries, writes a JSON file, shuffles a deck, finds the most frequent item,
computes the distance between two points, builds Pascal's triangle, detects a cycle, finds the longest increasing run,
makes change with the fewest coins, checks a sudoku board, computes a power set, finds the depth of a tree,
extracts the numbers from a text, checks the strength of a password, lists a folder's files
"""
_NUM_PAIRS = 400
_NUM_FUNCTIONS = 1500
_MOST_CHARACTERS = 280


def chat_prompts(draws: random.Random) -> list[str]:
    subjects = _items(_SUBJECTS)
    single = [task.format(subject) for task, subject in product(_lines(_TASKS), subjects)]
    paired = [draws.choice(_lines(_PAIRED_TASKS)).format(*draws.sample(subjects, 2)) for _ in range(_NUM_PAIRS)]
    return single + paired


def code_prompts(draws: random.Random) -> list[str]:
    made_up = [task.format(subject) for task, subject in product(_lines(_CODE_TASKS), _items(_CODE_SUBJECTS))]
    real = sorted({each for each in _unfinished_functions() if len(each) <= _MOST_CHARACTERS})
    return made_up + draws.sample(real, min(len(real), _NUM_FUNCTIONS))


def _unfinished_functions() -> Iterator[str]:
    library = Path(sysconfig.get_path("stdlib"))
    for path in [*library.glob("*.py"), *library.glob("*/*.py")]:
        if path.parent.name in ("test", "site-packages"):
            continue
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.FunctionDef) and node.args.args and (docstring := ast.get_docstring(node)):
                summary = " ".join(docstring.split("\n\n")[0].split())
                signature = f"def {node.name.lstrip('_')}({ast.unparse(node.args)}):"
                yield f'Complete this Python function.\n\n{signature}\n    """{summary}"""\n'


def _lines(text: str) -> list[str]:
    return [line.replace("\\n", "\n") for line in text.strip().splitlines()]


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def main(out: Path) -> None:
    draws = random.Random(0)
    prompts = chat_prompts(draws) + code_prompts(draws)
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    print(f"{len(prompts)} prompts")


if __name__ == "__main__":
    typer.run(main)
