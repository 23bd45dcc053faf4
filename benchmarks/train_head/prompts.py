"""Prompts to train on: every task on every subject. None is among the load test's, which the head is judged on."""

import random
from itertools import product

from draftlane.bench.workloads import built_in_workloads

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
EVALUATED_TOKENS = 128

_TASKS = """Explain {} to a beginner.|What should I know about {}?|Write a short story about {}.|Write a poem about {}.
Give me five tips about {}.|What are the arguments for and against {}?|Write an email to a friend about {}.
Describe the history of {}.|Why does {} matter?|Outline a short talk on {}.|How would you teach a child about {}?
Make a step-by-step plan for learning about {}.|You are a tour guide. Tell us about {}.|Write a blog post about {}.
What mistakes do people make with {}?|How does {} work?"""
_SUBJECTS = """photosynthesis|saving money|the Roman Empire|electric cars|sleep|baking bread|volcanoes|remote teams
black holes|learning a language|recycling|the stock market|camping|jazz|the human heart|online privacy|tides
public speaking|ancient Egypt|solar power|owning a dog|machine learning|buying a house|earthquakes|meditation|football
photography|the water cycle|democracy|healthy eating|cloud computing|the moon|moving abroad|antibiotics|painting
starting a business|migration of birds|nuclear energy|friendship|a mountain village|taxes|swimming|the internet
evolution|time travel|city transport|a wedding|coral reefs|writing a novel|exercise|the industrial revolution|magnets
a haunted house|customer service|probability|making pasta|studying for exams|a desert journey|social media|robots"""
_CODE_TASKS = """Write a Python function that {}.|Write a Python function that {}, and explain it.
Complete this Python function.\\n\\ndef solve(data: list) -> list:\\n    \"\"\"A function that {}.\"\"\"\\n
Write a Python class with a method that {}.|Write tests for a Python function that {}."""
_CODE_SUBJECTS = """reverses a string|finds the largest number in a list|checks whether a number is prime
sums even numbers
removes duplicates from a list|reads a CSV file|computes a factorial|sorts people by age|counts vowels|parses a date
finds the median|swaps keys and values in a dictionary|checks for a palindrome|walks a binary tree|validates an email
computes Fibonacci numbers|splits a list into chunks|finds common items of two lists|converts Celsius to Fahrenheit
finds the shortest path in a graph|capitalises each word|computes a greatest common divisor|rotates a list
finds the longest word|implements a stack|groups anagrams|computes a dot product|filters out negative numbers
formats a price|finds two numbers with a given sum|retries a failed call|computes the mean and variance"""


def training_prompts() -> list[str]:
    pairs = [*product(_split(_TASKS), _split(_SUBJECTS)), *product(_split(_CODE_TASKS), _split(_CODE_SUBJECTS))]
    prompts = [task.format(subject).replace("\\n", "\n") for task, subject in pairs]
    random.Random(0).shuffle(prompts)
    return prompts


def unseen_prompts() -> dict[str, list[str]]:
    return {each.name: [messages[0].content for messages in each.conversations] for each in built_in_workloads()}


def _split(text: str) -> list[str]:
    return text.replace("\n", "|").split("|")
